"""`udgraft experiment`."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from udgraft.cli import options
from udgraft.cli.augment import get_default_data_directory
from udgraft.cli.options import EXISTING_DIRECTORY, LANGUAGES, OUTPUT_DIRECTORY
from udgraft.cli.runs import print_costs, print_job_arrays, write_and_print_report
from udgraft.io.logging import format_duration, logger

if TYPE_CHECKING:
    from udgraft.experiment.graph import HashedPathGraph
    from udgraft.experiment.plan import Plan


@click.command("experiment")
@click.argument("recipe", required=False)
@click.option("--data", type=EXISTING_DIRECTORY, help="Default: data/, or else the bundled sample.")
@click.option("--langs", type=LANGUAGES, help="Replaces the recipe's languages.")
@click.option("--zero-shot", type=LANGUAGES, help="Withhold these languages' treebanks too.")
@click.option(
    "--teacher", type=EXISTING_DIRECTORY, help="A model. Default: train one for each seed."
)
@options.overrides_option
@click.option(
    "--out", type=OUTPUT_DIRECTORY, help="The run directory. Default: out/<recipe>-experiment."
)
@click.option("--trust-code", is_flag=True, help="Run the Python files that the arms name.")
@click.option("--dry-run", is_flag=True, help="List the stages and their cost, and write nothing.")
@click.option("--job-arrays", is_flag=True, hidden=True, help="For slurm/experiment.sh.")
def run_experiment(
    recipe: str | None,
    data: Path | None,
    langs: list[str] | None,
    zero_shot: list[str] | None,
    teacher: Path | None,
    overrides: tuple[str, ...],
    out: Path | None,
    trust_code: bool,
    dry_run: bool,
    job_arrays: bool,
) -> None:
    """Train and score every arm of a recipe, and write a report.

    RECIPE is a bundled name or a TOML file; by default laptop, or sample on the sample. The same
    command resumes, and after a change it runs only the stages that depend on it.

    \b
    udgraft experiment laptop --data data --dry-run
    udgraft experiment laptop --langs kk,hu --zero-shot kk --set 'experiment.seeds=[1,2]'
    """
    from udgraft.data.directory import is_sample_directory
    from udgraft.distributed.process_group import join_process_group
    from udgraft.experiment.design import check_code_is_trusted, load_design
    from udgraft.experiment.graph import HashedPathGraph
    from udgraft.experiment.planner import plan_experiment
    from udgraft.runs.loader import load_recipe
    from udgraft.workflows.runner import StageRunner

    start_time, data = time.monotonic(), data or get_default_data_directory()

    def create_plan() -> tuple[HashedPathGraph, Plan]:
        if is_sample := is_sample_directory(data):
            logger.info("Running on the bundled sample: it shows each stage, but measures nothing.")
        name = recipe or ("sample" if is_sample else "laptop")
        withheld = zero_shot and load_recipe(name, overrides).experiment.zero_shot + zero_shot
        shortcuts = {"languages": langs, "zero_shot": withheld}
        extra = [f"experiment.{key}={json.dumps(v)}" for key, v in shortcuts.items() if v]
        design = load_design(name, [*overrides, *extra], data, teacher)
        check_code_is_trusted(design, trust_code)
        run_directory = out or Path("out") / f"{design.recipe.name}-experiment"
        graph = HashedPathGraph(run_directory, offline=dry_run)
        plan = plan_experiment(graph, design)
        for language, resource_level in plan.languages:
            logger.info("%s is %s.", language.name, resource_level)
        return graph, plan

    with join_process_group() as process_group:
        graph, plan = process_group.run_on_rank_zero(create_plan)
        if dry_run:
            process_group.run_on_rank_zero(lambda: print_costs(graph, plan.design.recipe))
            return
        runner = StageRunner(graph, process_group)
        with runner.open_run("experiment", plan.design.recipe, plan):
            if job_arrays:
                process_group.run_on_rank_zero(lambda: print_job_arrays(graph))
                return
            unfinished, total = (
                process_group.run_on_rank_zero(graph.list_unfinished_stages),
                len(plan.stages),
            )
            logger.info("%d of %d stages are done already.", total - len(unfinished), total)
            runner.run_stages(unfinished)
        process_group.run_on_rank_zero(lambda: write_and_print_report(graph.run_directory))
    logger.info("Finished in %s.", format_duration(time.monotonic() - start_time))
