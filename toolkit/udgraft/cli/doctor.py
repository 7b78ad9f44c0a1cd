"""`udgraft doctor`."""

from pathlib import Path

import click

from udgraft.cli.options import OUTPUT_DIRECTORY


@click.command("doctor")
@click.option("--gpu", is_flag=True, help="Fail if a rank has no GPU.")
@click.option("--encoder", help="A Hub name or directory that must open offline. Default: mBERT.")
@click.option(
    "--out",
    "directories",
    type=OUTPUT_DIRECTORY,
    multiple=True,
    help="A directory that must be writable.",
)
def check_environment(gpu: bool, encoder: str | None, directories: tuple[Path, ...]) -> None:
    """Check this machine or, under srun, a whole allocation.

    It checks that MPI sees every rank (`ranks`), that each has its own supported GPU (`device`),
    that 16 MiB sum correctly (`allreduce`), that the `encoder` opens offline, that numba compiles
    (`kernels`), and that the caches and --out are writable (`directories`). A failed check names
    its nodes and a remedy, and sets the exit status to 1.

    \b
    srun udgraft doctor --gpu --encoder data/encoders/bert-base-multilingual-cased
    """
    from udgraft.distributed.process_group import join_process_group
    from udgraft.report.tables import print_table
    from udgraft.runs.recipe import ModelSettings
    from udgraft.workflows.doctor import run_checks

    encoder, rows = encoder or ModelSettings().encoder, []
    with join_process_group() as process_group:
        try:
            for result in run_checks(process_group, encoder, gpu, [*directories]):
                hosts = f" [{', '.join(result.hosts)}]" if process_group.size > 1 else ""
                status = "ok" if result.passed else "FAULT"
                rows.append([status, result.name, result.message + hosts])
        finally:  # A failed allreduce raises an exception after the first results.
            if process_group.is_rank_zero:
                print_table(None, rows)
    if process_group.is_rank_zero and any(status != "ok" for status, *_ in rows):
        raise SystemExit(1)
