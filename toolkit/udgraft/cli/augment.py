"""`udgraft augment`."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from udgraft.cli import options
from udgraft.cli.options import EXISTING_DIRECTORY, LANGUAGES, OUTPUT_DIRECTORY
from udgraft.cli.runs import print_costs, print_job_arrays
from udgraft.io.logging import format_duration, logger
from udgraft.runs.defaults import DEFAULT_DATA

if TYPE_CHECKING:
    from udgraft.report.tables import Table
    from udgraft.workflows.augment import AugmentationPlan
    from udgraft.workflows.fixed_graph import FixedPathGraph


@click.command("augment")
@click.option("--langs", type=LANGUAGES, required=True, help="Codes or names, as in br,tl,yo.")
@click.option("--teacher", type=EXISTING_DIRECTORY, help="A model. Default: train one.")
@click.option("--data", type=EXISTING_DIRECTORY, help="Default: data/, or else the bundled sample.")
@click.option("--recipe", "recipe_name", help="Default: standard, or sample on the sample.")
@click.option("--method", type=click.Choice(["graft", "self", "unsup"]), help="Default: graft.")
@click.option("--sentences", type=click.IntRange(1), help="Trees per language. Default: 1000.")
@click.option("--ranks", type=click.IntRange(1), help="Default: one per core or GPU.")
@click.option("--student", is_flag=True, help="Also train a parser on the new trees.")
@options.overrides_option
@click.option(
    "--out", type=OUTPUT_DIRECTORY, help="The run directory. Default: out/<recipe>-<langs>."
)
@click.option("--dry-run", is_flag=True, help="List the stages and their cost, and write nothing.")
@click.option("--job-arrays", is_flag=True, hidden=True, help="For slurm/submit.sh.")
@click.option("--models", type=OUTPUT_DIRECTORY, hidden=True, help="The parent of teacher/.")
def run_augmentation(
    langs: list[str],
    teacher: Path | None,
    data: Path | None,
    recipe_name: str | None,
    method: str | None,
    sentences: int | None,
    ranks: int | None,
    student: bool,
    overrides: tuple[str, ...],
    out: Path | None,
    dry_run: bool,
    job_arrays: bool,
    models: Path | None,
) -> None:
    """Generate a synthetic treebank for each language, from its raw and parallel text.

    Writes OUT/<lang>.conllu and OUT/report.html. The same command resumes.

    \b
    udgraft augment --langs br,tl,yo --data data --student
    """
    from udgraft.data.directory import is_sample_directory
    from udgraft.distributed.process_group import join_process_group
    from udgraft.runs.loader import load_recipe
    from udgraft.runs.records import RunDirectory
    from udgraft.treebank.catalogue import Catalogue
    from udgraft.workflows.augment import REPORT_FILE, get_default_run_directory, plan_augmentation
    from udgraft.workflows.fixed_graph import FixedPathGraph
    from udgraft.workflows.refine import write_first_batches
    from udgraft.workflows.runner import StageRunner
    from udgraft.workflows.text_stages import TargetData

    start_time, data = time.monotonic(), data or get_default_data_directory()
    shortcuts = {"augment.method": method, "augment.sentences": sentences}
    overrides += tuple(f"{key}={value}" for key, value in shortcuts.items() if value)

    def create_plan() -> tuple[FixedPathGraph, AugmentationPlan]:
        is_sample, catalogue = is_sample_directory(data), Catalogue(data / "ud")
        if is_sample:
            logger.info(
                "Running on the bundled sample: it shows each stage, but its trees are poor."
            )
        recipe = load_recipe(recipe_name or ("sample" if is_sample else "standard"), overrides)
        languages = [*dict.fromkeys(map(catalogue.resolve_language, langs))]
        codes = [language.code for language in languages]
        graph = FixedPathGraph(out or get_default_run_directory(recipe, codes), offline=dry_run)
        graph.models_directory = models
        plan = plan_augmentation(
            graph, TargetData(data, catalogue, languages), recipe, teacher, train_student=student
        )
        for language, resource_level in plan.languages:
            logger.info("%s is %s.", language.name, resource_level)
        run = RunDirectory(graph.run_directory)
        run.check_outputs_unmodified("report", [run.path / REPORT_FILE])
        return graph, plan

    with join_process_group() as process_group:
        graph, plan = process_group.run_on_rank_zero(create_plan)
        if dry_run:
            process_group.run_on_rank_zero(lambda: print_costs(graph, plan.recipe))
            return
        runner = StageRunner(graph, process_group)
        with runner.open_run("augment", plan.recipe, plan):
            if job_arrays:
                process_group.run_on_rank_zero(lambda: print_job_arrays(graph))
                return
            # The student is the last stage, and the report does not wait for it.
            split = len(plan.stages) - student
            runner.run_stages(plan.stages[:split], ranks)
            summary = process_group.run_on_rank_zero(lambda: write_report(graph, plan))
            batches = process_group.run_on_rank_zero(lambda: write_first_batches(graph, plan))
            runner.run_stages(plan.stages[split:])
        if process_group.is_rank_zero:
            print_summary(graph.run_directory, plan, summary)
            for batch in batches:
                click.echo(f"Correct:  {batch}")
    logger.info("Finished in %s.", format_duration(time.monotonic() - start_time))


def get_default_data_directory() -> Path:
    from udgraft.data.directory import SAMPLE_DATA

    return DEFAULT_DATA if DEFAULT_DATA.is_dir() else SAMPLE_DATA


def write_report(graph: FixedPathGraph, plan: AugmentationPlan) -> list[Table | str]:
    """Write `report.html` and return its summary. The caller holds the run lock."""
    from udgraft.report.augmentation import write_augmentation_page
    from udgraft.runs.records import RunDirectory
    from udgraft.workflows.augment import REPORT_FILE, load_language_results

    results, run = load_language_results(graph, plan), RunDirectory(graph.run_directory)
    with run.replace_outputs("report", [path := run.path / REPORT_FILE]):
        return write_augmentation_page(path, results, plan)


def print_summary(run_directory: Path, plan: AugmentationPlan, summary: list[Table | str]) -> None:
    from udgraft.report.tables import print_blocks
    from udgraft.workflows.augment import REPORT_FILE

    print_blocks(summary, sys.stdout)
    for treebank in plan.treebanks:
        click.echo(f"Treebank: {treebank}")
    click.echo(f"Report:   {run_directory / REPORT_FILE}")
    click.echo(f"Teacher:  {plan.teacher}")
    if plan.student:
        click.echo(f"Parser:   {plan.student}")
