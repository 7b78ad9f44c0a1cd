"""`udgraft train` and `test`, which train a parser and score it."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from udgraft.cli import options
from udgraft.cli.options import (
    EXISTING_DIRECTORY,
    EXISTING_FILE,
    LANGUAGES,
    OUTPUT_DIRECTORY,
    OUTPUT_FILE,
)
from udgraft.distributed.signals import handle_stop_signals
from udgraft.io.logging import log_warning

if TYPE_CHECKING:
    from udgraft.runs.recipe import Recipe
    from udgraft.workflows.evaluate import MetricScores

_PRINTED_METRICS = ("UPOS", "UFeats", "Lemmas", "UAS", "LAS")


@click.command("train", cls=options.MultiValueCommand)
@click.option("--recipe", "recipe_name", required=True, help="A bundled recipe or a TOML file.")
@click.option(
    "--data", type=EXISTING_DIRECTORY, help="A data directory; the recipe selects from its ud/."
)
@click.option("--train", "train_files", type=EXISTING_FILE, multiple=True, help="Or these files.")
@click.option("--dev", "dev_files", type=EXISTING_FILE, multiple=True, help="Scored each epoch.")
@click.option(
    "--synthetic", type=EXISTING_DIRECTORY, help="Add the .conllu files in this directory."
)
@click.option("--raw", type=EXISTING_FILE, multiple=True, help="Text for the recipe's [pipeline].")
@click.option(
    "--init", type=EXISTING_DIRECTORY, help="Continue from this model, with its architecture."
)
@click.option("--student", is_flag=True, help="Use the [student] settings, as --synthetic does.")
@click.option("--test", is_flag=True, help="Then score every test set, into OUT/scores.json.")
@options.overwrite_option
@options.overrides_option
@click.option("--out", type=OUTPUT_DIRECTORY, required=True, help="The run directory.")
def run_training(
    recipe_name: str,
    data: Path | None,
    train_files: tuple[Path, ...],
    dev_files: tuple[Path, ...],
    synthetic: Path | None,
    raw: tuple[Path, ...],
    init: Path | None,
    student: bool,
    test: bool,
    overwrite: bool,
    overrides: tuple[str, ...],
    out: Path,
) -> None:
    """Train a parser. The model is OUT/model, and the same command resumes.

    \b
    udgraft train --recipe laptop --data data --out out/teacher
    udgraft train --recipe laptop --train mine.conllu --init MODEL --student --out out/mine
    """
    if bool(data) == bool(train_files) or (data and dev_files):
        raise click.UsageError("Give either --data, or --train with or without --dev.")
    if test and not data:
        raise click.UsageError("--test scores the test sets of --data.")

    from udgraft.distributed.process_group import join_process_group

    with handle_stop_signals(ctrl_c=False), join_process_group() as process_group:
        from udgraft.runs.loader import load_recipe
        from udgraft.runs.records import RunDirectory
        from udgraft.workflows.evaluate import find_test_sets, score_test_sets
        from udgraft.workflows.train import TrainingInputs, train_model

        recipe = load_recipe(recipe_name, overrides)
        if student or synthetic:
            _warn_about_shadowed_overrides(overrides, recipe)
        if data and recipe.morph.is_enabled:
            raise click.UsageError("[morph] is for one language: name its files with --train.")
        if raw and not recipe.pipeline.model_dump(exclude_defaults=True):
            raise click.UsageError("--raw is for a recipe that sets a [pipeline].")
        test_sets = find_test_sets(data) if data and test else []
        # A format-1 run did not record its scores.json as an output.
        overwrite = overwrite or RunDirectory(out).read_record().format == 1
        inputs = TrainingInputs(data, train_files, dev_files, synthetic, raw, init)
        train_model(recipe, inputs, out, process_group, is_student=student or bool(synthetic))
        if test_sets:
            table = score_test_sets(
                out / "model", test_sets, out / "scores.json", process_group, overwrite
            )
            if process_group.is_rank_zero:
                _print_scores(table)
        if process_group.is_rank_zero:
            click.echo(out / "model")


def _warn_about_shadowed_overrides(overrides: tuple[str, ...], recipe: Recipe) -> None:
    tables = recipe.student.model_dump(include={"data", "training"})
    student_keys = {f"{table}.{key}" for table, keys in tables.items() for key in keys}
    for key in sorted(student_keys & {item.partition("=")[0].strip() for item in overrides}):
        log_warning(f"--set {key} is for the teacher; the student has its own student.{key}")


@click.command("test")
@click.argument("model", type=EXISTING_DIRECTORY)
@click.option("--data", type=EXISTING_DIRECTORY, required=True, help="A data directory.")
@click.option("--langs", type=LANGUAGES, help="Score only these languages, as in br,tl,yo.")
@click.option("-o", "--output", type=OUTPUT_FILE, help="Write all metrics to this JSON file.")
@options.overwrite_option
def evaluate_parser(
    model: Path, data: Path, langs: list[str] | None, output: Path | None, overwrite: bool
) -> None:
    """Score a model on the test sets of a data directory, with gold words.

    A test set that the model trained on is not scored.

    \b
    udgraft test out/standard-br-tl-yo/student/model --data data --langs br,tl,yo
    """
    from udgraft.distributed.process_group import join_process_group

    with handle_stop_signals(ctrl_c=False), join_process_group() as process_group:
        from udgraft.workflows.evaluate import find_test_sets, score_test_sets

        results = score_test_sets(
            model, find_test_sets(data, langs), output, process_group, overwrite
        )
        if process_group.is_rank_zero:
            _print_scores(results)


def _print_scores(results: dict[str, MetricScores]) -> None:
    from udgraft.report.tables import CellValue, print_table

    metrics = [name for name in _PRINTED_METRICS if name in next(iter(results.values()))]
    rows: list[list[CellValue]] = [
        [name, scores["Words"].gold, *(scores[metric].f1 for metric in metrics)]
        for name, scores in results.items()
    ]
    print_table(["Treebank", "Words", *metrics], rows)
