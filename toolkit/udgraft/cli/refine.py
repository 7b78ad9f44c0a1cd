"""`udgraft refine`."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from udgraft.cli import options
from udgraft.errors import InputError
from udgraft.io.logging import format_duration, logger

if TYPE_CHECKING:
    from udgraft.workflows.refinement_state import RefinementState


def _parse_checked_count(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> int | None:
    if text is None:
        return None
    if text != "all" and not (text.isdecimal() and len(text) < 10):
        raise click.BadParameter(f"{text!r} is neither a sentence count nor `all`")
    return sys.maxsize if text == "all" else int(text)


@click.command("refine")
@click.argument("run", type=options.EXISTING_DIRECTORY)
@click.argument("corrected", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--checked",
    "checked_count",
    metavar="N|all",
    callback=_parse_checked_count,
    help="Take the first N sentences of each file as checked, even if they are unchanged.",
)
@click.option("--lang", help="Refine only this language of the run. The files are in it.")
@click.option("--words", type=click.IntRange(1), help="The size of the next batch. Default: 1000.")
@options.overrides_option
@options.overwrite_option
def refine_run(
    run: Path,
    corrected: tuple[Path, ...],
    checked_count: int | None,
    lang: str | None,
    words: int | None,
    overrides: tuple[str, ...],
    overwrite: bool,
) -> None:
    """Train on corrected trees, regenerate the others, and choose the next ones to correct.

    RUN is the output directory of `augment`. A sentence counts as checked if its tree was
    corrected, or if it has the comment `# checked = yes`. The same command resumes.

    \b
    udgraft refine out/standard-br out/standard-br/refine/br/round-0/to-correct.conllu
    """
    from udgraft.io.files import path_exists
    from udgraft.io.outputs import guard_output
    from udgraft.runs.loader import load_recipe
    from udgraft.runs.records import RunDirectory
    from udgraft.treebank.files import list_distinct_files
    from udgraft.workflows.augment import REPORT_FILE
    from udgraft.workflows.refine import AugmentationRun, accept_corrections, write_first_batch
    from udgraft.workflows.refinement_state import REFINE_DIRECTORY

    start_time, augmentation = time.monotonic(), AugmentationRun.load(run)
    run_recipe, report = augmentation.plan.recipe, run / REFINE_DIRECTORY / REPORT_FILE
    inherited = (
        f"machine.precision={run_recipe.machine.precision}",
        f"data.custom_labels={run_recipe.data.custom_labels}",
    )
    recipe, paths = load_recipe("refine", inherited + overrides), list_distinct_files(corrected)
    with RunDirectory(run).acquire_lock("augment", run_recipe):
        all_states = augmentation.create_states()
        states = [state for state in all_states if not lang or state.language.has_alias(lang)]
        if not states:
            codes = ", ".join(state.language.code for state in all_states)
            raise InputError(f"--lang {lang} is not among the run's languages ({codes})", run)
        for state in states:
            state.copy_originals()
        accept_corrections(augmentation, states, paths, recipe, checked_count)
        for state in states:
            if not state.record.rounds:
                if words or not path_exists(state.get_batch_path(0)):
                    write_first_batch(state, words)
            elif not state.record.rounds[-1].is_finished:
                from udgraft.workflows.refinement_round import RefinementRound

                RefinementRound(augmentation, state, recipe).finish_round(words, overwrite)
            elif paths:
                logger.info("%s has no new corrections.", state.language.name)
        if refined := [state for state in all_states if state.finished_rounds]:
            from udgraft.report.refinement import write_refinement_page

            with guard_output(report, overwrite=overwrite):
                write_refinement_page(report, refined)
    for state in states:
        _print_summary(state)
    if refined:
        click.echo(f"Report:       {report}")
    logger.info("Finished in %s.", format_duration(time.monotonic() - start_time))


def _print_summary(state: RefinementState) -> None:
    number = 0
    if rounds := state.finished_rounds:
        from udgraft.report.refinement import build_curve_table
        from udgraft.report.tables import print_blocks

        number = rounds[-1].number
        print_blocks([build_curve_table(state)], sys.stdout)
        click.echo(f"Parser:       {state.model_directory}")
        click.echo(f"Treebank:     {state.get_treebank_path(number)}")
    if (batch := state.get_batch_path(number)).exists():
        click.echo(f"Correct next: {batch}")
