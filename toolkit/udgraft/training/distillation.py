"""Knowledge distillation: a small parser's initial weights, its soft targets and its loss."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load_file, save
from torch import Tensor
from torch.nn import functional

from udgraft.io.files import write_atomically
from udgraft.parser.encoder import Encoder
from udgraft.parser.encoder_loading import silence_transformers
from udgraft.parser.language_identification import LanguageIdentifier
from udgraft.parser.model import ParserOutput
from udgraft.parser.predictor import ParseResult, score_relations
from udgraft.parser.pruning import SubwordSelector, count_subwords, save_pruned_encoder
from udgraft.parser.word_encoder import BiLstm, BiLstmConfig, WordEncoder, select_features
from udgraft.runs.recipe import DistillSettings
from udgraft.training.dataset import TARGET_COLUMNS, plan_batches
from udgraft.training.parser_task import LabelledBatch, ParserTask
from udgraft.training.recombination import TreeRecombiner
from udgraft.training.trainer import Indices
from udgraft.treebank.labels import RELATION_ORDER, TAG_ORDER, encode_one_hot
from udgraft.treebank.sentence import strip_subtype

HEAD_CANDIDATE_COUNT = 6
MIN_PROBABILITY = 1e-6
_DEPREL, _HEAD = map(TARGET_COLUMNS.index, ("deprel", "head"))
_SPLITTER_KEYS = ("whole_words", "lexicons", "transliterate")  # in an encoder's configuration


class SoftTargets[Array](NamedTuple):
    """The large model's distributions for each word."""

    heads: Array  # (words, HEAD_CANDIDATE_COUNT) the most probable ones, with 0 for the root
    head_probabilities: Array  # (words, HEAD_CANDIDATE_COUNT)
    tag_probabilities: Array  # (words, TAG_ORDER)
    relation_probabilities: Array  # (words, RELATION_ORDER) given the head in its tree


def create_word_encoder(
    teacher: Encoder, language: str, word_counts: Mapping[str, int], settings: DistillSettings
) -> WordEncoder:
    """Return an untrained encoder with the tokens of `teacher` that `language` may need."""
    selector, splitter = SubwordSelector(teacher), teacher.splitter
    subword_counts, subword_ids = (
        count_subwords(teacher, word_counts),
        {*range(selector.token_count)},
    )
    if selector.supports_pruning:
        subword_ids = selector.select_ids([subword_counts], settings.subwords)
    table = teacher.transformer.get_input_embeddings().weight.detach()
    used_ids = {*subword_counts, *splitter.lexicons.get(language, {}).values()}
    embeddings = reduce_embeddings(table, sorted(used_ids), settings.embedding_size)
    config, teacher_fields = BiLstmConfig(), vars(teacher.transformer.config)
    config.update({key: teacher_fields[key] for key in _SPLITTER_KEYS if key in teacher_fields})
    config.update({"vocab_size": len(embeddings), "features": select_features(word_counts)})
    config.update({"hidden_size": 2 * settings.lstm_size, "num_hidden_layers": settings.layers})
    encoder = WordEncoder(BiLstm(config, embeddings), teacher.tokenizer)
    # With this one language, the identifier selects its lexicon for every sentence.
    encoder.splitter.language_identifier = LanguageIdentifier.train({language: word_counts})
    with TemporaryDirectory() as name, silence_transformers():
        encoder.save(directory := Path(name))
        save_pruned_encoder(encoder, subword_ids, [language], directory)
        return WordEncoder.load_directory(directory)


def reduce_embeddings(table: Tensor, token_ids: Sequence[int], size: int) -> Tensor:
    """Project each row of `table` on the first `size` principal components of those at `token_ids`.

    The rows are normalized first, and the result has a mean variance of 1 at `token_ids`.
    """
    sample = functional.normalize(table[token_ids])
    mean = sample.mean(0)
    variances, components = torch.linalg.eigh((sample - mean).T @ (sample - mean) / len(sample))
    components = components[:, -size:] / variances[-size:].mean().clamp(min=1e-12).sqrt()
    return table @ components / table.norm(dim=1, keepdim=True).clamp(min=1e-12) - mean @ components


def extract_soft_targets(results: Sequence[ParseResult]) -> Iterator[SoftTargets[NDArray[Any]]]:
    """Yield the targets of each of the `results` of one `Predictor`."""
    if not results:
        return
    all_heads = np.concatenate([result.heads for result in results])
    relations = score_relations(results, all_heads).probabilities[:, : len(RELATION_ORDER)]
    relations[all_heads == 0] = 0  # The scores exclude `root`, which these words always get.
    bounds = np.cumsum([len(result.heads) for result in results])
    for result, sentence_relations in zip(results, np.split(relations, bounds[:-1]), strict=True):
        arcs = np.pad(np.exp(result.arc_scores), ((0, 0), (0, HEAD_CANDIDATE_COUNT)))
        heads = np.argsort(-arcs, axis=1)[:, :HEAD_CANDIDATE_COUNT]
        head_probabilities = np.take_along_axis(arcs, heads, axis=1)
        distributions = head_probabilities, result.tag_probabilities, sentence_relations
        yield SoftTargets(
            np.where(head_probabilities > 0, heads, 0).astype(np.int16),
            *(distribution.astype(np.float16) for distribution in distributions),
        )


def save_soft_targets(path: Path, sentences: Sequence[SoftTargets[NDArray[Any]]]) -> None:
    columns = map(np.concatenate, zip(*sentences, strict=True))
    arrays = dict(zip(SoftTargets._fields, columns, strict=True))
    arrays["word_bounds"] = np.cumsum([0, *(len(sentence.heads) for sentence in sentences)])
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(arrays))


class DistillationBatch(NamedTuple):
    labelled: LabelledBatch
    soft_targets: SoftTargets[Tensor]


class DistillationTask(ParserTask):
    """Fits the large model's distributions of heads, relations and tags beside its annotations.

    Each epoch trains on new recombinations of the sentences.
    """

    description = "Distilling"
    dev_name = "Agreement with the large model on held-out raw text"

    def __init__(self, path: Path, soft_weight: float, *arguments: Any):
        """`path` has the soft targets of the training sentences. `arguments` are `ParserTask`'s."""
        super().__init__(*arguments)
        arrays, labels = load_file(path), self.model.labels
        self._word_bounds, self._soft_weight = arrays.pop("word_bounds"), soft_weight
        self._soft_targets = self._source_soft_targets = SoftTargets(**arrays)
        self._source_targets = targets = self._dataset.get_targets(np.arange(len(self.lengths)))
        heads = np.column_stack([targets[:, _HEAD], self._soft_targets.heads])
        self._recombiner = TreeRecombiner(targets, labels, self._word_bounds, heads)
        relations = [*map(strip_subtype, labels["deprel"])]
        self._tag_by_label, self._relation_by_label = (
            torch.tensor(encode_one_hot(*pair), device=self.model.device)
            for pair in ((labels["upos"], TAG_ORDER), (relations, RELATION_ORDER))
        )

    def plan_epoch(self, epoch: int) -> list[Indices]:
        """Replace the dataset and the soft targets with those of `epoch`; return its batches."""
        seed, source = self._sampler.recipe.seed, self._source_soft_targets
        indices, generator = np.concatenate(super().plan_epoch(epoch)), Random(f"{seed} {epoch}")
        sentences = [self._recombiner.generate_sentence(i, generator) for i in indices.tolist()]
        forms, arcs, heads = map(np.concatenate, zip(*sentences, strict=True))
        targets = self._source_targets[forms]
        targets[:, _DEPREL], targets[:, _HEAD] = self._source_targets[arcs, _DEPREL], heads[:, 0]
        self._word_bounds = np.cumsum([0, *(len(sentence.heads) for sentence in sentences)])
        self._dataset = self._sampler.dataset.select_words(forms, self._word_bounds, targets)
        self.lengths = self._dataset.lengths
        self._soft_targets = SoftTargets(
            heads=heads[:, 1:],
            head_probabilities=source.head_probabilities[arcs],
            tag_probabilities=source.tag_probabilities[forms],
            relation_probabilities=source.relation_probabilities[arcs],
        )
        shuffler, batch_size = np.random.default_rng([seed, epoch]), self.settings.batch_subwords
        return plan_batches(np.arange(len(sentences)), self.lengths, batch_size, shuffler)

    def collate_micro_batches(self, indices: Indices, subsets: list[Indices]) -> list[Any]:
        batches, bounds = [], self._word_bounds
        labelled_batches = super().collate_micro_batches(indices, subsets)
        for subset, labelled in zip(subsets, labelled_batches, strict=True):
            rows = np.concatenate(
                [*map(np.arange, bounds[subset], bounds[subset + 1], strict=True)]
            )
            targets = SoftTargets(*(torch.from_numpy(array[rows]) for array in self._soft_targets))
            batches.append(DistillationBatch(labelled, targets))
        return batches

    def compute_loss(self, batch: Any) -> Tensor:
        labelled, targets = batch
        output: ParserOutput = self.model(labelled.inputs)
        losses, logits = self.compute_column_losses(output, labelled)
        head_scores = output.arc_scores.gather(1, targets.heads.long())
        soft_losses = {"head": -(targets.head_probabilities * head_scores).sum()}
        for column, class_by_label, probabilities in (
            ("upos", self._tag_by_label, targets.tag_probabilities),
            ("deprel", self._relation_by_label, targets.relation_probabilities),
        ):
            if column in logits:  # The classes are UD's tags, or its relations without subtypes.
                predictions = logits[column].softmax(1) @ class_by_label + MIN_PROBABILITY
                soft_losses[column] = -(probabilities * predictions.log()).sum()
        for column, soft_loss in soft_losses.items():
            losses[column] = losses[column].lerp(soft_loss, self._soft_weight)
        return labelled.average_losses(losses)
