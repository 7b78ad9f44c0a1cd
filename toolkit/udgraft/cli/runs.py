"""`udgraft status`, `stage` and `report`, which operate on an existing run directory.

`augment` and `experiment` also print the listings of a stage graph that are defined here.
"""

from collections import Counter
from contextlib import chdir, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from udgraft.cli.options import EXISTING_DIRECTORY
from udgraft.errors import InputError
from udgraft.io.logging import format_count, format_duration, logger

if TYPE_CHECKING:
    from udgraft.runs.recipe import Recipe
    from udgraft.workflows.graph import StageGraph, StagePlan

STOPPED_HINT = (
    "A stopped stage has failed or was interrupted, and the same command resumes it. Under SLURM, "
    "its log is udgraft-<stage>-<job>_<index>.out in the directory from which you submitted."
)


@click.command("status")
@click.argument("run", type=EXISTING_DIRECTORY)
def print_status(run: Path) -> None:
    """Show the state of each stage of an `experiment`, `augment` or `distill` run.

    \b
    udgraft status out/laptop-experiment
    """
    from udgraft.experiment.graph import HashedPathGraph
    from udgraft.experiment.plan import STAGES_DIRECTORY, read_plan
    from udgraft.report.tables import print_table
    from udgraft.training.metrics import read_metrics
    from udgraft.workflows.runner import get_stage_state

    graph, rows = load_graph(run), []
    for planned in graph.get_ordered_stages():
        state, detail = get_stage_state(graph, planned), ""
        if results := graph.get_results(planned):
            detail = format_duration(results["seconds"])
        elif planned.size == "train" and (metrics := read_metrics(planned.directory)):
            detail = f"step {metrics[-1]['step']:,}, epoch {metrics[-1].get('epoch', 0):.2f}"
        rows.append([planned.name, state, detail])
    print_table(None, rows)
    counts = ", ".join(f"{n} {state}" for state, n in Counter(row[1] for row in rows).items())
    click.echo(f"{format_count(len(rows), 'stage')}: {counts}.")
    if any(row[1] == "stopped" for row in rows):
        click.echo(STOPPED_HINT)
    if isinstance(graph, HashedPathGraph):
        used = {*graph.stages, *(read_plan(run).design.given_teacher or Path()).parts}
        directory = run / STAGES_DIRECTORY
        if unused := [path.name for path in sorted(directory.glob("*")) if path.name not in used]:
            click.echo(f"Left in {directory} by earlier settings, and not used now:")
            click.echo("\n".join(f"  {name}" for name in unused))


def load_graph(run_directory: Path) -> StageGraph:
    """Return the stage graph that is stored in the `plan.json` of `run_directory`."""
    from udgraft.experiment.graph import HashedPathGraph
    from udgraft.workflows import distill
    from udgraft.workflows.fixed_graph import FixedPathGraph
    from udgraft.workflows.graph import StagePlan, read_stage_plan

    plan = read_stage_plan(run_directory, StagePlan)
    if plan.command in ("augment", distill.COMMAND):
        return FixedPathGraph(enter_working_directory(run_directory, plan), plan)
    return HashedPathGraph(run_directory, plan)


def enter_working_directory(run_directory: Path, plan: StagePlan) -> Path:
    """Change to the directory that the paths in `plan` are relative to, until the command ends.

    Return the path of `run_directory` from there. Raise `InputError` if it was moved or copied.
    """
    if not (plan.working_directory and plan.run_directory):
        return run_directory
    for directory in (plan.working_directory, Path.cwd()):
        planned_path = directory / plan.run_directory
        if directory.is_dir() and planned_path.is_dir() and planned_path.samefile(run_directory):
            if not directory.samefile(Path.cwd()):
                logger.info("Relative paths refer to %s.", directory)
                click.get_current_context().with_resource(chdir(directory))
            return plan.run_directory
    message = f"was planned as {plan.working_directory / plan.run_directory}"
    raise InputError(
        f"{message}; run `udgraft {plan.command}` again with this --out", run_directory
    )


def print_costs(graph: StageGraph, recipe: Recipe) -> None:
    """Check the inputs of the unfinished stages, and print their estimated costs."""
    from udgraft.report.tables import Cell, CellValue, make_number_cell, print_table
    from udgraft.workflows.costs import V100_FLOP_RATE, Cost, measure_flop_rate

    stages = {planned.name: planned.load_stage() for planned in graph.list_unfinished_stages()}
    for stage in stages.values():
        stage.check_inputs()
    reusable = graph.find_reusable_stages()
    costs = {name: s.estimate_cost(graph) for name, s in stages.items() if name not in reusable}
    flop_rate = measure_flop_rate(recipe)

    def format_row(name: str, cost: Cost | None) -> list[CellValue]:
        if cost is None:
            return [name, None, Cell("done in another run" if name in reusable else "done", 0)]
        seconds = cost.other_seconds + cost.encoder_flops / flop_rate
        teraflops = make_number_cell(cost.encoder_flops / 1e12, ",.1f")
        return [name, teraflops, Cell(format_duration(seconds), seconds)]

    total = Cost(*map(sum, zip(Cost(other_seconds=0), *costs.values(), strict=True)))
    rows = [format_row(stage.name, costs.get(stage.name)) for stage in graph.get_ordered_stages()]
    rows.append(format_row(f"{format_count(len(costs), 'stage')} to run", total))
    print_table(["Stage", "TFLOP", "Time here"], rows)
    click.echo(f"GPU-hours on V100s: {total.encoder_flops / V100_FLOP_RATE / 3600:,.1f}")
    click.echo(f"Disk space for models: {total.disk_bytes / 1e9:,.1f} GB")
    click.echo("All are rough estimates.")


def print_job_arrays(graph: StageGraph) -> None:
    """Print each job array as `resource class|indices of its dependencies|stage names`."""
    from udgraft.workflows.runner import group_into_job_arrays

    for stages, dependencies in group_into_job_arrays(graph.list_unfinished_stages()):
        names = " ".join(stage.name for stage in stages)
        click.echo(f"{stages[0].size}|{' '.join(map(str, dependencies))}|{names}")


@click.command("stage", hidden=True)
@click.argument("run", type=EXISTING_DIRECTORY)
@click.argument("names", nargs=-1, required=True)
@click.option("--local", is_flag=True, help="Exit at once on SIGTERM, which no scheduler sends.")
def run_stages(run: Path, names: tuple[str, ...], local: bool) -> None:
    # Job array elements and the local ranks of `augment` run this command.
    from udgraft.distributed.process_group import join_process_group
    from udgraft.distributed.signals import handle_stop_signals

    signals = nullcontext() if local else handle_stop_signals(ctrl_c=False)
    with signals, join_process_group() as process_group:
        from udgraft.workflows.runner import StageRunner

        runner = StageRunner(load_graph(run), process_group)
        for name in names:
            runner.run_planned_stage(name)


@click.command("report")
@click.argument("run", type=EXISTING_DIRECTORY)
def write_run_report(run: Path) -> None:
    """Write the report of a finished run: RUN/report for an experiment, else RUN/report.html.

    \b
    udgraft report out/laptop-experiment
    """
    from udgraft.cli.augment import print_summary, write_report
    from udgraft.runs.records import RunDirectory
    from udgraft.workflows.augment import AugmentationPlan
    from udgraft.workflows.fixed_graph import FixedPathGraph
    from udgraft.workflows.graph import read_stage_plan
    from udgraft.workflows.refine import write_first_batches

    if RunDirectory(run).read_record().command != "augment":
        write_and_print_report(run)
        return
    plan = read_stage_plan(run, AugmentationPlan)
    run = enter_working_directory(run, plan)
    graph = FixedPathGraph(run, plan)
    with RunDirectory(run).acquire_lock("augment", plan.recipe):
        if unfinished := [s.name for s in graph.list_unfinished_stages() if s.size != "train"]:
            raise InputError(f"the stage {unfinished[0]} is not done; see `udgraft status`", run)
        print_summary(run, plan, write_report(graph, plan))
        write_first_batches(graph, plan)  # The verdict names them, and job arrays end here.


def write_and_print_report(run: Path) -> None:
    from udgraft.experiment.plan import REPORT_DIRECTORY
    from udgraft.report.experiment.output import print_summary, write_experiment_report

    print_summary(write_experiment_report(run))
    click.echo(f"Report: {run / REPORT_DIRECTORY / 'report.html'}")
