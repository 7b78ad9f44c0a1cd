"""`udgraft distill`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from udgraft.cli import options
from udgraft.cli.options import EXISTING_DIRECTORY, OUTPUT_DIRECTORY
from udgraft.io.logging import logger

if TYPE_CHECKING:
    from udgraft.runs.defaults import ParsingPrecision
    from udgraft.runs.recipe import Recipe
    from udgraft.workflows.fixed_graph import FixedPathGraph
    from udgraft.workflows.graph import StagePlan


@click.command("distill")
@click.argument("model", type=EXISTING_DIRECTORY)
@click.option("--data", type=EXISTING_DIRECTORY, required=True, help="A data directory.")
@click.option("--lang", required=True, help="A code or a name, as in br.")
@click.option("--recipe", "recipe_name", default="distill", help="Default: distill.")
@options.overrides_option
@options.precision_option
@click.option("--ranks", type=click.IntRange(1), help="Default: one per core or GPU.")
@click.option("--out", type=OUTPUT_DIRECTORY, required=True, help="The run directory.")
def run_distillation(
    model: Path,
    data: Path,
    lang: str,
    recipe_name: str,
    overrides: tuple[str, ...],
    precision: ParsingPrecision,
    ranks: int | None,
    out: Path,
) -> None:
    """Train a small, fast parser for one language on MODEL's output for its raw text.

    The result is OUT/model, and the same command resumes. --precision and --ranks apply to MODEL.

    \b
    udgraft distill out/standard-br-tl-yo/student/model --data data --lang br --out out/small-br
    """
    from udgraft.distributed.process_group import join_process_group
    from udgraft.runs.loader import load_recipe
    from udgraft.treebank.catalogue import Catalogue
    from udgraft.workflows.distill import COMMAND, plan_distillation
    from udgraft.workflows.fixed_graph import FixedPathGraph
    from udgraft.workflows.runner import StageRunner
    from udgraft.workflows.text_stages import TargetData

    def create_plan() -> tuple[FixedPathGraph, Recipe, StagePlan]:
        recipe, catalogue = load_recipe(recipe_name, overrides), Catalogue(data / "ud")
        graph = FixedPathGraph(out)
        target = TargetData(data, catalogue, [catalogue.resolve_language(lang)])
        return graph, recipe, plan_distillation(graph, target, recipe, model, precision)

    with join_process_group() as process_group:
        graph, recipe, plan = process_group.run_on_rank_zero(create_plan)
        runner = StageRunner(graph, process_group)
        with runner.open_run(COMMAND, recipe, plan):
            runner.run_stages(plan.stages, ranks)
        if process_group.is_rank_zero:
            scores = (graph.get_results(plan.stages[-1]) or {})["dev"]
            summary = ", ".join(f"{name} {value:.1f}" for name, value in scores.items())
            logger.info("Agreement with %s on held-out sentences: %s.", model, summary)
            click.echo(out / "model")
