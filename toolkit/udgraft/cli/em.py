"""`udgraft em`."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from udgraft.cli import options
from udgraft.errors import InputError
from udgraft.runs import defaults

if TYPE_CHECKING:
    from udgraft.em.model import IterationMetrics


def _check_finite(_: click.Context, __: click.Parameter, value: float) -> float:
    if not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


@click.command("em", context_settings={"show_default": True})
@click.argument("parsed", nargs=-1, required=True, type=click.Path(allow_dash=True, path_type=Path))
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="The model to write."
)
@click.option(
    "--iterations",
    type=click.IntRange(min=0),
    default=defaults.EM_ITERATIONS,
    help="Number of EM iterations; 0 only initializes the counts.",
)
@click.option(
    "--start",
    type=click.Choice(["trees", "random"]),
    default=defaults.EM_START,
    help="Initialize from the input's heads, or randomly.",
)
@click.option(
    "--smoothing",
    type=click.FloatRange(min=0),
    callback=_check_finite,
    default=defaults.EM_SMOOTHING,
    help="Weight of the back-off to unigrams, in arcs; 0 is unsmoothed.",
)
@click.option(
    "--held-out",
    type=click.FloatRange(0, 1, max_open=True),
    callback=_check_finite,
    default=defaults.EM_HELD_OUT,
    help="Fraction of sentences that is scored but not trained on.",
)
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    default=defaults.SEED,
    help="Seed for the held-out split and the random initialization.",
)
@options.overwrite_option
def run_em(
    parsed: tuple[Path, ...],
    output: Path,
    iterations: int,
    start: Literal["trees", "random"],
    smoothing: float,
    held_out: float,
    seed: int,
    overwrite: bool,
) -> None:
    """Fit a bigram dependency model to a parser's output, by EM.

    PARSED are CoNLL-U files, of which only FORM and HEAD are used; some heads may be missing.
    Sentences of over 256 words are skipped, with a warning. The log-likelihood per word at each
    iteration is written to standard output. Any number of ranks gives the same model.

    \b
    Examples:
      udgraft em br.parsed.conllu -o br.safetensors
      mpiexec -n 4 udgraft em br.parsed.conllu --iterations 20 -o br.safetensors
    """
    from udgraft.distributed.process_group import join_process_group
    from udgraft.em.fit import fit_files
    from udgraft.em.model import check_model_path
    from udgraft.io.files import STANDARD_STREAM
    from udgraft.io.outputs import guard_output
    from udgraft.runs.recipe import EmSettings

    settings = EmSettings(
        iterations=iterations, start=start, smoothing=smoothing, held_out=held_out
    )
    with join_process_group() as process_group, ExitStack() as stack:
        for path in parsed:
            if process_group.size > 1 and (path == STANDARD_STREAM or path.is_fifo()):
                message = f"{process_group.size} ranks cannot read a stream; save it to a file"
                raise InputError(message, path)
        guard = guard_output(output, overwrite=overwrite, inputs=parsed)
        process_group.run_on_rank_zero(lambda: check_model_path(output))
        process_group.run_on_rank_zero(lambda: stack.enter_context(guard))
        model = fit_files(parsed, settings, seed=seed, process_group=process_group)
        process_group.run_on_rank_zero(lambda: model.save(output))
        if process_group.is_rank_zero:
            _print_history(model.history)


def _print_history(history: list[IterationMetrics]) -> None:
    from udgraft.report.tables import Cell, print_table

    def make_cell(value: float | None) -> Cell:
        # An ASCII minus sign keeps the output machine-readable.
        return Cell("-", 0) if value is None else Cell(f"{value:.5f}", value)

    rows = [(row.number, make_cell(row.training), make_cell(row.held_out)) for row in history]
    print_table(["Iteration", "Training", "Held-out"], rows)
