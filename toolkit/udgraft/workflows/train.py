"""`udgraft train`, as a graph of one stage."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from udgraft.data.isolation import ZeroShotPolicy
from udgraft.data.pipeline_data import PipelineTrainingData
from udgraft.data.sources import (
    create_synthetic_sources,
    list_synthetic_files,
    select_catalogue_sources,
    select_file_sources,
)
from udgraft.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from udgraft.errors import InputError
from udgraft.runs.recipe import PipelineSettings, Recipe
from udgraft.treebank.catalogue import Catalogue
from udgraft.workflows.fixed_graph import FixedPathGraph
from udgraft.workflows.label_stage import find_inventories
from udgraft.workflows.runner import StageRunner
from udgraft.workflows.training_stages import TrainStage, check_architecture, check_model_isolation


class TrainingInputs(NamedTuple):
    """The paths that `udgraft train` takes. One of `data_directory` and `train_files` is set."""

    data_directory: Path | None = None
    train_files: Sequence[Path] = ()
    dev_files: Sequence[Path] = ()
    synthetic_directory: Path | None = None
    raw_files: Sequence[Path] = ()
    initial_model: Path | None = None


def train_model(
    recipe: Recipe,
    inputs: TrainingInputs,
    run_directory: Path,
    process_group: ProcessGroup = SINGLE_PROCESS,
    *,
    is_student: bool = False,
) -> None:
    """Train `run_directory/model`, resuming from the last checkpoint if there is one.

    Raise `InputError` if the run was started with other data or settings.
    """

    def create_graph() -> FixedPathGraph:
        graph = FixedPathGraph(run_directory)
        graph.add(_create_stage(graph, recipe, inputs, is_student), "model", record_name="model")
        return graph

    graph = process_group.run_on_rank_zero(create_graph)
    runner, stages = StageRunner(graph, process_group), graph.get_ordered_stages()
    with runner.open_run("train", stages[0].load_stage().recipe, plan=None):
        runner.run_stages(stages)


def _create_stage(
    graph: FixedPathGraph, recipe: Recipe, inputs: TrainingInputs, is_student: bool
) -> TrainStage:
    data_directory, train_files, dev_files, synthetic_directory, raw_files, initial_model = inputs
    catalogue = Catalogue(data_directory / "ud") if data_directory else None
    recipe = recipe.derive_student_recipe() if is_student else recipe
    recipe = recipe.resolve_auto_encoder()  # Without a target language, there is no signal.
    policy = ZeroShotPolicy.from_labels(recipe.data.withhold, catalogue)
    if initial_model:
        if initial_model.resolve() == (graph.run_directory / "model").resolve():
            message = "is the model to continue from (--init); choose another --out"
            raise InputError(message, initial_model)
        check_architecture(recipe, initial_model)
        check_model_isolation(initial_model, policy)
    if catalogue:
        sources = select_catalogue_sources(catalogue, recipe.data)
    else:
        sources = select_file_sources(train_files, dev_files, recipe.morph, recipe.data.withhold)
    if synthetic_directory:
        paths = list_synthetic_files(synthetic_directory)
        sources.train.extend(create_synthetic_sources(paths, recipe.data))
    pipeline_data = None
    if recipe.pipeline != PipelineSettings():
        pipeline_data = PipelineTrainingData.from_treebanks(recipe, sources.train).add_raw_text(
            raw_files,
            related_files=[*train_files, *dev_files],
            held_out=dev_files,
            data_directory=data_directory,
        )
    return TrainStage(
        recipe=recipe,
        sources=sources,
        initial_model=initial_model,
        encoder=None if initial_model else graph.resolve_encoder(recipe, data_directory),
        pipeline_data=pipeline_data,
        inventories=find_inventories(graph, sources.train),
    )
