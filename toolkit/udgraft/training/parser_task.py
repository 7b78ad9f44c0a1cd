"""Multi-task training of the parser: UPOS, FEATS, lemmas, heads and relations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from udgraft.data.pipeline_data import PipelineTrainingData
from udgraft.data.sources import Sources, TreebankFiles
from udgraft.distributed.process_group import ProcessGroup
from udgraft.io.files import path_exists
from udgraft.io.logging import logger
from udgraft.parser.device import choose_device, move_to_device
from udgraft.parser.encoder import Encoder
from udgraft.parser.encoder_loading import check_encoder
from udgraft.parser.inventory import load_inventories
from udgraft.parser.metadata import load_pipeline
from udgraft.parser.model import ParserBatch, ParserModel, ParserOutput
from udgraft.parser.serialization import load_model, save_model
from udgraft.parser.tokenization import Subwords, WordVectors
from udgraft.parser.transition_head import OracleBatch, TransitionScorer
from udgraft.runs.recipe import Recipe, resolve_limit
from udgraft.runs.records import CHECKPOINT_DIRECTORY
from udgraft.text.pipeline import Pipeline
from udgraft.training.backends import open_allreduce_backend
from udgraft.training.dataset import (
    MISSING,
    TARGET_COLUMNS,
    EpochSampler,
    TrainingDataset,
    encode_dataset,
)
from udgraft.training.inventories import extend_inventories
from udgraft.training.lexicon import install_lexicons
from udgraft.training.metrics import check_tensorboard, format_curve_key
from udgraft.training.orthography import add_orthographies
from udgraft.training.trainer import Indices, ParameterGroup, Task, Trainer
from udgraft.training.validation import score_model

SELECTION_METRICS = ("UPOS", "UFeats", "Lemmas", "UAS", "LAS")


@dataclass(frozen=True)
class LearningCurves:
    """Test sets to score during training, for the metrics only: nothing is selected on them."""

    test_sets: dict[str, Path] = field(default_factory=dict)
    point_count: int = 0  # evenly spaced, the last at the end of training


NO_CURVES = LearningCurves()


class LabelledBatch(NamedTuple):
    inputs: ParserBatch
    targets: Tensor  # (words, TARGET_COLUMNS)
    oracle: OracleBatch | None  # only for a transition-based parser
    annotated_counts: dict[str, int]  # each column's annotated words in the global batch

    def average_losses(self, losses: dict[str, Tensor]) -> Tensor:
        """Return the sum of the columns' `losses`, each divided by its annotated word count."""
        return torch.stack([loss / self.annotated_counts[c] for c, loss in losses.items()]).sum()


class ParserTask(Task[LabelledBatch]):
    """The loss is the sum over columns of the mean loss of the words annotated in that column."""

    description = "Training"
    dev_name = "The dev sets of the training treebanks"  # on the model card
    model: ParserModel

    def __init__(
        self,
        model: ParserModel,
        sampler: EpochSampler,
        process_group: ProcessGroup,
        curves: LearningCurves = NO_CURVES,
    ):
        self.model, self.encoder = model, model.encoder
        self.settings = settings = sampler.recipe.training
        self.curve_point_count = curves.point_count if curves.test_sets else 0
        self._sampler, self._dataset = sampler, sampler.dataset
        self.lengths = sampler.dataset.lengths
        self._test_sets, self._process_group = curves.test_sets, process_group
        model.set_dropout(sampler.recipe.dropout)
        model.encoder.freeze_parameters(settings.frozen_layers, settings.freeze_embeddings)
        encoder_parameters = [p for p in model.encoder.parameters() if p.requires_grad]
        self.parameter_groups = [
            ParameterGroup("head", [*model.heads.parameters()], settings.head_rate),
            ParameterGroup("encoder", encoder_parameters, settings.encoder_rate, is_encoder=True),
        ]

    def plan_epoch(self, epoch: int) -> list[Indices]:
        return self._sampler.sample_batches(epoch)

    def iterate_repeated_sentences(self) -> Iterator[Subwords]:
        """Yield the dataset if each rank encodes a sentence more than once, with the same input."""
        sentence_count = len(self.lengths)
        visit_count = self.settings.epochs * sum(map(len, self.plan_epoch(0)))
        is_repeated = visit_count >= 2 * sentence_count * self._process_group.size
        if is_repeated and not self.encoder.input_mask_probability:
            yield from self._dataset.get_subwords(np.arange(sentence_count))

    def get_token_ids(self, indices: Indices) -> NDArray[np.int32]:
        return self._dataset.get_token_ids(indices)

    def collate_micro_batches(
        self, indices: Indices, subsets: list[Indices]
    ) -> list[LabelledBatch]:
        counts = (self._dataset.get_targets(indices) != MISSING).sum(axis=0).clip(min=1)
        annotated_counts = dict(zip(TARGET_COLUMNS, counts.tolist(), strict=True))
        return [self._collate_sentences(subset, annotated_counts) for subset in subsets]

    def compute_loss(self, batch: LabelledBatch) -> Tensor:
        return batch.average_losses(self.compute_column_losses(self.model(batch.inputs), batch)[0])

    def compute_column_losses(
        self, output: ParserOutput, batch: LabelledBatch
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return each column's summed loss, and the logits of the columns other than HEAD."""
        gold = dict(zip(TARGET_COLUMNS, batch.targets.unbind(1), strict=True))
        logits, losses = dict(output.tag_logits), {}
        sum_cross_entropy = partial(functional.cross_entropy, reduction="sum")
        if self.model.predicts_trees:
            logits["deprel"] = self.model.score_relations(output, gold["head"].clamp(min=0))
            if isinstance(scorer := self.model.heads.arcs, TransitionScorer):
                losses["head"] = scorer.compute_loss(output.arc_scores, batch.oracle)
            else:
                arc_scores = output.arc_scores
                if output.linearization_scores is not None:
                    arc_scores = arc_scores + output.linearization_scores
                losses["head"] = functional.nll_loss(arc_scores, gold["head"], reduction="sum")
            losses["deprel"] = sum_cross_entropy(logits["deprel"], gold["deprel"])
        smoothing = self.settings.label_smoothing
        for column, scores in output.tag_logits.items():
            losses[column] = sum_cross_entropy(scores, gold[column], label_smoothing=smoothing)
        return losses, logits

    def evaluate_model(self, description: str) -> dict[str, float]:
        """Return the F1 of each of the `SELECTION_METRICS` on the dev sets, if there are any."""
        if not self._dataset.dev_path.stat().st_size:
            return {}
        scores = score_model(self.model, self._dataset.dev_path, self._process_group)
        metrics = {name: scores[name].f1 for name in SELECTION_METRICS if name in scores}
        summary = ", ".join(f"{name} {value:.1f}" for name, value in metrics.items())
        logger.info("%s, on the dev sets: %s.", description, summary)
        return metrics

    def measure_curves(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, path in self._test_sets.items():
            scores = score_model(self.model, path, self._process_group)
            metrics |= {format_curve_key(name, key): scores[key].f1 for key in ("UAS", "LAS")}
        return metrics

    def _collate_sentences(self, indices: Indices, counts: dict[str, int]) -> LabelledBatch:
        sentences, targets = self._dataset.get_subwords(indices), self._dataset.get_targets(indices)
        columns, oracle = dict(zip(TARGET_COLUMNS, targets.T, strict=True)), None
        if isinstance(scorer := self.model.heads.arcs, TransitionScorer):
            ends = np.cumsum([len(sentence.word_starts) for sentence in sentences])
            oracle = scorer.collate_oracle(np.split(columns["head"], ends[:-1]))
        inputs = self.model.collate_sentences(sentences, columns["upos"].copy())
        return LabelledBatch(inputs, torch.from_numpy(targets), oracle, counts)


def train_parser(
    recipe: Recipe,
    sources: Sources,
    run_directory: Path,
    initial_model: Path | None,
    encoder_source: Path | str,
    step_count: int | None,
    curves: LearningCurves,
    pipeline_data: PipelineTrainingData | None,
    process_group: ProcessGroup,
    lexicons: Mapping[str, Path] = {},
    inventory_paths: Sequence[Path] = (),
    orthographies: Mapping[str, Path] = {},
    create_task: Callable[..., ParserTask] = ParserTask,
) -> dict[str, Any]:
    """Train or resume a model, write `run_directory/model`, and return `epoch`, `dev` and `steps`.

    Training starts from `initial_model` if given, else from `encoder_source`. `step_count` fixes
    the total number of steps. Without `pipeline_data`, `initial_model`'s pipeline is retained.
    `lexicons` has the translation embeddings to add to the encoder, by language code.
    The model gets the inventories in `inventory_paths`, extended by its gold sentences.
    `orthographies` has the profiles that were trained on raw text, likewise.
    """
    check_tensorboard(recipe.machine.tensorboard)
    if not initial_model:
        check_encoder(encoder_source, recipe)
    device = choose_device(process_group)
    parent = load_model(initial_model) if initial_model else None
    layer_count = resolve_limit(recipe.model.layers)
    encoder = parent.encoder if parent else Encoder.load(encoder_source, layer_count)
    if recipe.model.transliterate and not parent:
        encoder.enable_transliteration()
    install_lexicons(encoder, lexicons, sources.train)
    vectors = parent.vectors if parent else None
    if recipe.data.vectors:
        max_word_count = resolve_limit(recipe.data.vector_words)
        vectors = WordVectors.read_fasttext(Path(recipe.data.vectors), max_word_count)
    dataset_directory, pipeline = run_directory / CHECKPOINT_DIRECTORY / "corpus", Pipeline()

    def tokenize_words(forms: Sequence[str], treebank: TreebankFiles) -> Subwords:
        code = treebank.text_language
        is_known = treebank.language or code in encoder.splitter.lexicons
        return encoder.splitter.split_words(forms, vectors, code if is_known else None)

    def prepare_inputs() -> None:  # The pipeline is trained now, so that its errors come early.
        nonlocal pipeline
        if not path_exists(dataset_directory):
            labels = parent.labels if parent else None
            encode_dataset(dataset_directory, sources, tokenize_words, labels, recipe)
        if pipeline_data:
            pipeline = pipeline_data.train_pipeline()
        elif initial_model:
            pipeline = load_pipeline(initial_model)
        pipeline = add_orthographies(pipeline, sources.train, orthographies)

    process_group.run_on_rank_zero(prepare_inputs)
    dataset = TrainingDataset(dataset_directory)
    word_count = sum(source.words for source in dataset.sources)
    logger.info(f"Training on {word_count:,} words from {len(dataset.sources)} treebanks.")

    torch.manual_seed(recipe.seed)
    epoch_size = len(dataset.lengths)
    if parent:
        changes = {"ud_constraints": recipe.model.ud_constraints}  # No weight depends on it.
        parent.settings = parent.settings.model_copy(update=changes)
        model = parent.extend_labels(dataset.labels, vectors)
    else:
        model = ParserModel(encoder, recipe.model, dataset.labels, vectors)
        # A student trained from the encoder takes as many steps as its teacher, for comparability.
        epoch_size = dataset.gold_sentence_count or epoch_size
    for path in inventory_paths:
        model.inventories |= load_inventories(path)
    model.inventories = extend_inventories(model.inventories, sources.train, encoder.splitter)
    move_to_device(model, device, recipe.machine.precision)
    sampler = EpochSampler(dataset, recipe, epoch_size, step_count)
    with open_allreduce_backend(process_group, device, recipe.machine.backend) as allreduce:
        task = create_task(model, sampler, process_group, curves)
        trainer = Trainer(task, recipe, run_directory, process_group, allreduce)
        with encoder.cache_frozen_layers(task.iterate_repeated_sentences()):
            results = _fine_tune_model(trainer, task) if parent else trainer.train_model()

    def save_results() -> None:
        save_model(
            run_directory / "model",
            model,
            dataset.sources,
            pipeline,
            [dev.language for dev in sources.dev if recipe.training.keep == "best"],
            sentence_hashes=dataset.read_sentence_hashes(sources, recipe),
            subword_ids=dataset.collect_subword_ids(),
            scores={task.dev_name: results["dev"]} if results["dev"] else {},
            init=initial_model,
        )

    process_group.run_on_rank_zero(save_results)
    return results


def _fine_tune_model(trainer: Trainer[LabelledBatch], task: ParserTask) -> dict[str, Any]:
    """Train, and interpolate the result with the initial weights by `training.initial_share`."""
    initial_weight, parameters = task.settings.initial_share, trainer.optimizer.parameters.values()
    initial_values = [p.detach().to("cpu", copy=True) for p in parameters if initial_weight]
    results = trainer.train_model(measure_initial_curves=True)
    if initial_weight:
        for parameter, initial_value in zip(parameters, initial_values, strict=True):
            parameter.data.lerp_(initial_value.to(parameter), initial_weight)
        results["dev"] = task.evaluate_model("After interpolation with the initial weights")
    return results
