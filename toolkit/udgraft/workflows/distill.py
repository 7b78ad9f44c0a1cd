"""`udgraft distill`: the stages that make a small parser for one language from a large model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from udgraft.data.isolation import ZeroShotPolicy
from udgraft.data.sources import Sources, create_synthetic_sources
from udgraft.errors import InputError
from udgraft.io.files import path_exists
from udgraft.parser.metadata import (
    PIPELINE_DIRECTORY,
    Distillation,
    compute_network_checksum,
    load_pipeline,
)
from udgraft.projection.corpora import find_parallel_corpora
from udgraft.runs.defaults import ParsingPrecision
from udgraft.runs.recipe import DataSettings, ModelSettings, PipelineSettings, Recipe
from udgraft.runs.records import Json
from udgraft.text.corpora import sample_raw_text
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.annotation import mark_synthetic
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.sentence import Sentence
from udgraft.workflows.fixed_graph import FixedPathGraph
from udgraft.workflows.graph import Stage, StageContext, StagePlan
from udgraft.workflows.text_stages import TargetData, TextInputStage, add_language_stage
from udgraft.workflows.training_stages import ARCHITECTURE_KEYS, check_model_isolation
from udgraft.workflows.treebank_stages import TeacherStage, check_teacher

if TYPE_CHECKING:
    from udgraft.parser.predictor import Predictor

COMMAND = "distill"
SENTENCES_FILE, DEV_FILE = "sentences.conllu", "agreement.conllu"
SOFT_TARGETS_FILE, INITIAL_MODEL_DIRECTORY = "soft-targets.safetensors", "initial-model"
# One sentence in `DEV_INTERVAL` measures the agreement with the large model, and is not trained on.
DEV_INTERVAL, MAX_DEV_SENTENCES = 40, 200
_SIZE_KEYS = {"arc_size", "relation_size", "distance_bias"}


class DistillationTextStage(TextInputStage, frozen=True):
    """Samples the language's raw and parallel text, and stores the small model's pipeline."""

    kind = "distillation text"
    settings = ("seed", "text", "distill.sentences")
    outputs = (SENTENCES_FILE, PIPELINE_DIRECTORY)

    parallel_texts: list[Path]
    stored_pipeline: Path | None  # the large model's, if the small one retains it

    def run(self, context: StageContext) -> Json:
        sentence_filter = self.create_filter(context)
        paths = [*self.segmenter_data.raw, *self.parallel_texts]
        sample = sample_raw_text(paths, sentence_filter, 0, self.recipe.distill.sentences)
        write_conllu(context.directory / SENTENCES_FILE, sample.em_sentences)
        if self.stored_pipeline:
            pipeline = Pipeline.load(self.stored_pipeline)
        else:
            pipeline = self.segmenter_data.train_pipeline()
        profiles = {**sentence_filter.pipeline.orthographies, **pipeline.orthographies}
        profiles = {self.language: profiles[self.language]}
        pipeline = replace(pipeline, orthographies=profiles, target_languages=())
        pipeline.with_language(self.language).save(context.directory / PIPELINE_DIRECTORY)
        return self.report_counts(self.language_name, sentence_filter)


class InitialModelStage(Stage, frozen=True):
    """Stores an untrained small model, with the large model's embeddings and training record."""

    kind = "initial model"
    settings = (
        *("seed", "distill.subwords", "distill.embedding_size", "distill.lstm_size"),
        *("distill.layers", *(f"model.{key}" for key in sorted(_SIZE_KEYS))),
    )
    outputs = (INITIAL_MODEL_DIRECTORY,)

    language: str
    teacher: Path
    sentences: Path
    pipeline: Path

    def run(self, context: StageContext) -> None:
        import torch

        from udgraft.parser.model import ParserModel
        from udgraft.parser.serialization import load_model, save_model
        from udgraft.training.distillation import create_word_encoder

        teacher, recipe = load_model(self.teacher), self.recipe
        word_counts = Counter(chain.from_iterable(s.forms for s in read_conllu(self.sentences)))
        torch.manual_seed(recipe.seed)
        encoder = create_word_encoder(teacher.encoder, self.language, word_counts, recipe.distill)
        changes = ModelSettings().model_dump(include=ARCHITECTURE_KEYS)
        changes |= recipe.model.model_dump(include=_SIZE_KEYS) | {"layers": encoder.layer_count}
        # Training adds the labels that occur in the language.
        labels: dict[str, list[str]] = {column: [] for column in teacher.labels}
        model = ParserModel(encoder, teacher.settings.model_copy(update=changes), labels)
        model.inventories = {c: i for c, i in teacher.inventories.items() if c == self.language}
        checksum = compute_network_checksum(self.teacher)
        save_model(
            context.directory / INITIAL_MODEL_DIRECTORY,
            model,
            [],
            Pipeline.load(self.pipeline),
            init=self.teacher,
            distillation=Distillation(language=self.language, teacher=checksum),
        )


class SoftTargetStage(TeacherStage, frozen=True):
    """Stores the large model's annotations, and its distributions for the training sentences."""

    kind = "soft targets"

    sentences: Path
    precision: ParsingPrecision

    def get_outputs(self, directory: Path) -> list[Path]:
        return [
            directory / name for name in (f"{self.language}.conllu", DEV_FILE, SOFT_TARGETS_FILE)
        ]

    def load_teacher(self, context: StageContext) -> Predictor:
        from udgraft.workflows.parse import load_predictor

        load = partial(load_predictor, self.teacher, context.process_group, None, self.precision)
        return context.get_cached((self.kind, self.teacher), load)

    def run(self, context: StageContext) -> None:
        import numpy as np

        from udgraft.training.distillation import extract_soft_targets, save_soft_targets
        from udgraft.workflows.parse import write_on_rank_zero

        teacher, dev_sentences, soft_targets = self.load_teacher(context), list[Sentence](), []
        trees_path, dev_path, soft_targets_path = self.get_outputs(context.directory)

        def parse_chunk(chunk: list[Sentence]) -> Iterator[tuple[Sentence, Any]]:
            results = [*teacher.parse_with_scores(chunk, self.language)]
            for result, targets in zip(results, extract_soft_targets(results), strict=True):
                scores = np.take_along_axis(result.arc_scores, result.heads[:, None], axis=1)[:, 0]
                confidences = np.exp(scores) * result.relations.probabilities
                mark_synthetic(result.sentence, COMMAND, confidences)
                yield result.sentence, targets

        def iterate_training_trees() -> Iterator[Sentence]:
            read = partial(read_conllu, self.sentences)
            results = self.map_sentences(context, parse_chunk, read, "parsing")
            for index, (sentence, targets) in enumerate(results):
                if index % DEV_INTERVAL or len(dev_sentences) == MAX_DEV_SENTENCES:
                    soft_targets.append(targets)
                    yield sentence
                else:
                    dev_sentences.append(sentence)

        def save_results() -> None:
            write_conllu(dev_path, dev_sentences)
            save_soft_targets(soft_targets_path, soft_targets)

        write_on_rank_zero(trees_path, iterate_training_trees(), context.process_group)
        context.process_group.run_on_rank_zero(save_results)


class DistillStage(Stage, frozen=True):
    """Trains the small model. Its kind is the command, because it shares the run's `run.json`."""

    kind = COMMAND
    resource_class = "train"
    settings = (
        *("seed", "dropout", "training", "model.ud_constraints"),
        *("distill.soft_weight", "distill.step_factor"),
    )
    outputs = ("model",)

    initial_model: Path
    trees: Path
    dev_trees: Path
    soft_targets: Path

    def run(self, context: StageContext) -> Json:
        from udgraft.training.distillation import DistillationTask
        from udgraft.training.parser_task import NO_CURVES, train_parser

        train, dev = create_synthetic_sources([self.trees, self.dev_trees], DataSettings())
        word_count = sum(len(sentence.words) for sentence in read_conllu(self.trees))
        step_count = round(self.recipe.distill.step_factor * word_count**0.5)
        return train_parser(
            self.recipe,
            Sources([train], [dev]),
            context.directory,
            self.initial_model,
            "",
            max(step_count, self.recipe.training.epochs),
            NO_CURVES,
            None,
            context.process_group,
            create_task=partial(
                DistillationTask, self.soft_targets, self.recipe.distill.soft_weight
            ),
        )


def plan_distillation(
    graph: FixedPathGraph,
    data: TargetData,
    recipe: Recipe,
    teacher: Path,
    precision: ParsingPrecision,
) -> StagePlan:
    """Validate the inputs, add the stages for the one language of `data`, and return the plan."""
    (language,) = data.languages
    code, data = language.code, replace(data, given_teacher=teacher)
    check_teacher(teacher, recipe)
    if graph.run_directory.resolve().is_relative_to(teacher.resolve()):
        raise InputError("--out is the model directory, or inside it", graph.run_directory)
    policy = ZeroShotPolicy.from_recipes([recipe], data.catalogue, data.languages)
    check_model_isolation(teacher, policy)

    text = DistillationTextStage(
        **DistillationTextStage.get_shared_fields(data, recipe, language),
        parallel_texts=[c.target for c in find_parallel_corpora(data.directory, language, set())],
        stored_pipeline=_find_stored_pipeline(teacher, recipe, code),
    )
    sentences, pipeline = text.get_outputs(add_language_stage(graph, text, code, "text"))
    shared = {"recipe": recipe, "language": code, "teacher": teacher, "sentences": sentences}
    initial = InitialModelStage.model_validate(shared | {"pipeline": pipeline})
    (initial_model,) = initial.get_outputs(add_language_stage(graph, initial, code, initial.kind))
    parse = SoftTargetStage.model_validate(
        shared | {"raw_text": text.raw_text, "precision": precision}
    )
    trees, dev_trees, soft_targets = parse.get_outputs(
        add_language_stage(graph, parse, code, parse.kind)
    )
    training = DistillStage(
        recipe=recipe,
        initial_model=initial_model,
        trees=trees,
        dev_trees=dev_trees,
        soft_targets=soft_targets,
    )
    graph.add(training, f"distill {code} seed{recipe.seed}", record_name="model")
    return StagePlan(
        command=COMMAND, stages=graph.get_ordered_stages(), files=graph.get_external_files()
    )


def _find_stored_pipeline(teacher: Path, recipe: Recipe, code: str) -> Path | None:
    """Return the pipeline of `teacher`, unless it is another language's or `recipe` sets one."""
    path = teacher / PIPELINE_DIRECTORY
    is_usable = load_pipeline(teacher).segmenter.language in (code, "") and path_exists(path)
    return path if is_usable and recipe.pipeline == PipelineSettings() else None
