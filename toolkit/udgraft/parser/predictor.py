"""Batched prediction: annotated copies of the input sentences, in order and in bounded memory.

A chunk of sentences passes three steps: encoding, decoding the heads, and labelling. The first two
end by queueing device work and its copy to the host. On a GPU each step runs one chunk ahead of the
next, so the host reads, tokenizes, decodes and writes while the device encodes.
"""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from udgraft.errors import InputError
from udgraft.parser.batching import (
    iterate_chunks,
    map_batches_in_parallel,
    prefetch_items,
    restore_order,
    select_top_indices,
    start_host_copy,
)
from udgraft.parser.collation import move_batch, pin_batch
from udgraft.parser.inventory import LabelInventory
from udgraft.parser.label_filter import LabelFilter, group_word_indices
from udgraft.parser.lemmas import apply_edit_script
from udgraft.parser.model import ParserModel, ParserOutput
from udgraft.parser.relations import (
    Indices,
    RelationFeatures,
    RelationLabeller,
    RelationPredictions,
    RelationScores,
    compute_logarithms,
)
from udgraft.parser.tokenization import Subwords
from udgraft.parser.transition_head import TransitionScorer
from udgraft.runs.defaults import Decoder
from udgraft.treebank.annotation import set_confidence, set_tree
from udgraft.treebank.labels import TAG_ORDER, encode_one_hot
from udgraft.treebank.sentence import BLANK, Row, Sentence
from udgraft.trees.decode import ArcScores, decode_batch

CHUNK_WORDS = {"cpu": 12_000, "cuda": 40_000}
LEMMA_CANDIDATE_COUNT = 4


@dataclass
class ParseResult:
    """A sentence parsed without constraints, and the scores to decode and label another tree."""

    sentence: Sentence
    arc_scores: NDArray[np.float32]  # (words, 1 + words) log P(head | dependent), root in column 0
    heads: Indices  # (words,)
    relations: RelationPredictions
    tag_probabilities: NDArray[np.float32]  # (words, TAG_ORDER)
    labeller: RelationLabeller
    features: RelationFeatures  # shared by the sentences of a chunk
    feature_offsets: tuple[int, int]  # the sentence's first row in each tensor of `features`
    label_filter: LabelFilter | None = None


def score_relations(results: Sequence[ParseResult], heads: Indices) -> RelationScores:
    """Score the arcs to `heads` (words,), over all the words of one `Predictor`'s `results`."""
    pending, start = [], 0
    for _, group in groupby(results, lambda result: id(result.features)):
        members = [*group]
        lengths = np.array([len(result.heads) for result in members])
        offsets = np.array([result.feature_offsets for result in members])
        offsets[:, 0] -= lengths.cumsum() - lengths
        dependents, roots = np.repeat(offsets, lengths, axis=0).T
        arcs = dependents + np.arange(len(roots)), roots + heads[start : start + len(roots)]
        pending.append(members[0].labeller.start_scoring(members[0].features, *arcs))
        start += len(roots)
    return RelationScores(*map(np.concatenate, zip(*(wait() for wait in pending), strict=True)))


class _EncodedBatch(NamedTuple):
    # (words, columns): the fields of `Predictor._pack_scores`, and the padded arc scores.
    wait_for_scores: Callable[[], NDArray[np.float32]]
    features: RelationFeatures
    word_counts: NDArray[np.int64]  # (sentences,)


class _EncodedChunk(NamedTuple):
    sentences: list[Sentence]  # in the order of `batches`
    indices: list[int]  # of `sentences` in the input
    words: list[Row]
    forms: list[str]  # of `words`
    batches: list[_EncodedBatch]
    filters: list[LabelFilter | None]  # one for each of `sentences`


class _Trees(NamedTuple):
    """The best heads of a chunk, whose relations are being scored."""

    arcs: ArcScores
    heads: Indices  # (words,)
    wait_for_relations: Callable[[], RelationScores]
    features: RelationFeatures
    root_offsets: Indices  # (sentences,) into `features.heads`


class _TaggedChunk(NamedTuple):
    sentences: list[Sentence]
    indices: list[int]
    words: list[Row]
    tag_probabilities: NDArray[np.float32]  # (words, TAG_ORDER)
    trees: _Trees | None  # None for a tagger
    filters: list[LabelFilter | None]


class Predictor:
    def __init__(self, model: ParserModel, decoder: Decoder | None = None):
        if decoder and not model.is_graph_based:
            raise InputError(f"decoder {decoder!r} requires a graph-based parser")
        self.model = model
        self.decoder: Decoder = decoder or model.settings.decoder
        self.keeps_tags = bool(model.input_columns)  # whether the input's UPOS takes precedence
        self.chunk_word_count = CHUNK_WORDS[model.device.type]
        self.prefetch_count = int(model.device.type != "cpu")
        # The taggers hold about three copies of their logits.
        value_count = 3 * sum(map(len, model.labels.values()))
        self.batch_size = model.encoder.select_batch_size(value_count)
        self._labeller, self._tag_columns = RelationLabeller(model), [*model.heads.taggers]
        self._labels = {column: np.array(labels, object) for column, labels in model.labels.items()}
        self._tag_by_label = encode_one_hot(model.labels["upos"], TAG_ORDER)
        self._tag_ids = {tag: tag_id for tag_id, tag in enumerate(model.labels["upos"])}
        self._filters: dict[str | None, LabelFilter] = {
            code: LabelFilter(inventory) for code, inventory in model.inventories.items()
        }
        if len(self._filters) == 1 and not model.encoder.splitter.language_identifier:
            self._filters[None] = next(iter(self._filters.values()))  # A one-language model.

    def with_inventories(self, inventories: Mapping[str, LabelInventory]) -> Predictor:
        """Return a predictor on the same model, with `inventories` for these language codes."""
        predictor = copy(self)
        predictor._filters = self._filters | {c: LabelFilter(i) for c, i in inventories.items()}
        return predictor

    def without_morphology(self) -> Predictor:
        """Return a predictor on the same model that skips FEATS and LEMMA, its largest taggers."""
        predictor = copy(self)
        predictor._tag_columns = [column for column in self._tag_columns if column == "upos"]
        return predictor

    def parse(
        self,
        sentences: Iterable[Sentence],
        confidence: bool = False,
        language: str | None = None,
        in_place: bool = False,
    ) -> Iterator[Sentence]:
        """Yield copies of `sentences` with LEMMA, UPOS, FEATS, HEAD and DEPREL predicted.

        `language` selects a lexicon and a label inventory; by default it is identified.
        `in_place` annotates `sentences` themselves.
        """
        sentences = sentences if in_place else map(Sentence.copy, sentences)
        is_constrained = self.model.settings.ud_constraints and self._labeller.has_ud_labels
        for chunk in self._iterate_tagged_chunks(sentences, language):
            if trees := chunk.trees:
                heads, relations = self._set_trees(chunk, trees, is_constrained)
                if confidence:
                    head_scores = trees.arcs.values[trees.arcs.row_offsets + heads]
                    probabilities = (np.exp(head_scores) * relations.probabilities).tolist()
                    for sentence, span in zip(chunk.sentences, trees.arcs.spans, strict=True):
                        set_confidence(sentence, probabilities[span])
            yield from restore_order(chunk.sentences, chunk.indices)

    def parse_with_scores(
        self, sentences: Iterable[Sentence], language: str | None = None, in_place: bool = False
    ) -> Iterator[ParseResult]:
        sentences = sentences if in_place else map(Sentence.copy, sentences)
        if not self.model.is_graph_based:
            raise InputError("arc scores require a graph-based parser (model.parser=graph)")
        chunks = self._iterate_tagged_chunks(sentences, language)
        return chain.from_iterable(self._create_results(c, c.trees) for c in chunks if c.trees)

    def _iterate_tagged_chunks(
        self, sentences: Iterable[Sentence], language: str | None
    ) -> Iterator[_TaggedChunk]:
        if self.model.training:  # `eval` visits every module, which is slow for a single sentence.
            self.model.eval()
        chunks = iterate_chunks(sentences, self.chunk_word_count)
        encoded = map(partial(self._encode_chunk, language), chunks)
        tagged = map(self._decode_chunk, prefetch_items(encoded, self.prefetch_count))
        return prefetch_items(tagged, self.prefetch_count)

    def _encode_chunk(self, language: str | None, sentences: list[Sentence]) -> _EncodedChunk:
        words, splitter = [sentence.words for sentence in sentences], self.model.encoder.splitter
        forms, languages = [[word.form for word in each] for each in words], [language] * len(words)
        if self._filters:
            languages = [splitter.resolve_language(each, language) for each in forms]
        subwords = splitter.split_sentences(forms, self.model.vectors, languages)
        indices, batches = map_batches_in_parallel(
            lambda batch: self._encode_batch(
                [words[index] for index in batch], [subwords[index] for index in batch]
            ),
            [len(each.ids) for each in subwords],
            self.model.device,
            self.batch_size,
        )
        return _EncodedChunk(
            sentences=[sentences[index] for index in indices],
            indices=indices,
            words=[*chain.from_iterable(words[index] for index in indices)],
            forms=[*chain.from_iterable(forms[index] for index in indices)],
            batches=batches,
            filters=[self._filters.get(languages[index]) for index in indices],
        )

    @torch.inference_mode()
    def _encode_batch(self, words: list[list[Row]], subwords: list[Subwords]) -> _EncodedBatch:
        model, device = self.model, self.model.device
        input_tags = [word.upos for word in chain(*words)] if model.input_columns else []
        tag_ids = np.array([self._tag_ids.get(tag, -1) for tag in input_tags], np.int64)
        batch = model.collate_sentences(subwords, tag_ids)
        batch = move_batch(pin_batch(batch, device), device)
        output: ParserOutput = model(batch, self._tag_columns)
        word_counts = np.array([len(each.word_starts) for each in subwords])
        arc_scores = output.arc_scores
        if isinstance(scorer := model.heads.arcs, TransitionScorer):
            arc_scores = scorer.score_decoded_arcs(arc_scores, word_counts.tolist())
        scores = torch.cat([*self._pack_scores(output.tag_logits), arc_scores], dim=1)
        features = RelationFeatures(output.dependent_features, output.head_features.flatten(0, 1))
        return _EncodedBatch(start_host_copy(scores), features, word_counts)

    @staticmethod
    def _pack_scores(tag_logits: dict[str, Tensor]) -> Iterator[Tensor]:
        """Yield (words, columns) floats: UPOS probabilities, the best FEATS and lemma label IDs."""
        for column, logits in tag_logits.items():
            if column == "upos":
                yield logits.softmax(1)
            else:
                yield select_top_indices(logits, _count_packed_columns(column, logits.shape[1]))

    @torch.inference_mode()
    def _decode_chunk(self, chunk: _EncodedChunk) -> _TaggedChunk:
        """Decode the heads, queue the scoring of their relations, and write the tags."""
        tag_blocks, arc_blocks, node_counts = [], [], []
        for wait_for_scores, _, word_counts in chunk.batches:
            scores, node_count = wait_for_scores(), 1 + word_counts.max()
            is_node = np.arange(node_count) <= np.repeat(word_counts, word_counts)[:, None]
            tag_blocks.append(scores[:, :-node_count])
            arc_blocks.append(scores[:, -node_count:][is_node])
            node_counts += [node_count] * len(word_counts)
        trees, word_counts = None, np.concatenate([batch.word_counts for batch in chunk.batches])
        if self.model.predicts_trees:
            arcs = ArcScores(np.concatenate(arc_blocks), np.append(0, word_counts.cumsum()))
            heads = decode_batch(arcs, self.decoder)
            root_offsets = np.cumsum([0, *node_counts[:-1]])
            tensors = zip(*(batch.features for batch in chunk.batches), strict=True)
            features = RelationFeatures(*map(torch.cat, tensors))
            head_indices = np.repeat(root_offsets, word_counts) + heads
            wait = self._labeller.start_scoring(features, np.arange(len(heads)), head_indices)
            trees = _Trees(arcs, heads, wait, features, root_offsets)
        words = chunk.words
        tag_probabilities, scripts = self._set_tags(words, chunk.forms, np.concatenate(tag_blocks))
        for label_filter, rows in group_word_indices(chunk.filters, word_counts).items():
            selected = [words[row] for row in rows.tolist()]
            if not self.keeps_tags:
                tag_probabilities[rows] = label_filter.retag_words(
                    selected, tag_probabilities[rows]
                )
            label_filter.restrict_words(selected, scripts[rows])
        return _TaggedChunk(
            chunk.sentences, chunk.indices, words, tag_probabilities, trees, chunk.filters
        )

    def _set_tags(
        self, words: list[Row], forms: list[str], scores: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], NDArray[np.object_]]:
        """Write the packed `scores` into `words`.

        Return (words, TAG_ORDER) probabilities and (words, candidates) lemma edit scripts.
        """
        scripts = np.empty((len(words), 0), object)
        tag_probabilities = np.zeros((len(words), len(TAG_ORDER)), np.float32)
        for column in self._tag_columns:
            labels = self._labels[column]
            values, scores = np.hsplit(scores, [_count_packed_columns(column, len(labels))])
            if column == "upos":
                tag_probabilities = values @ self._tag_by_label
                for word, tag in zip(words, labels[values.argmax(1)].tolist(), strict=True):
                    word.upos = word.upos if self.keeps_tags and word.upos != BLANK else tag
            elif column == "feats":
                best_labels = labels[values[:, 0].astype(int)].tolist()
                for word, feats in zip(words, best_labels, strict=True):
                    word.feats = feats
            else:
                scripts = labels[values.astype(int)]
                for word, lemma in zip(words, _select_lemmas(forms, scripts), strict=True):
                    word.lemma = lemma
        return tag_probabilities, scripts

    def _set_trees(
        self, chunk: _TaggedChunk, trees: _Trees, is_constrained: bool
    ) -> tuple[Indices, RelationPredictions]:
        """Label `trees` and write them into the chunk's sentences. Return heads and relations."""
        heads, scores = trees.heads, trees.wait_for_relations()
        if is_constrained:
            tag_scores = compute_logarithms(chunk.tag_probabilities)
            if self.keeps_tags or not self.model.labels["upos"]:  # The tags are given.
                tag_scores = compute_logarithms(
                    encode_one_hot([word.upos for word in chunk.words], TAG_ORDER)
                )
            heads, relations = self._labeller.apply_constraints(
                chunk.words, trees.arcs, heads, scores, tag_scores, self.decoder
            )
        else:
            relations = self._labeller.select_labels(scores, heads)
        head_list = heads.tolist()
        for sentence, span, label_filter in zip(
            chunk.sentences, trees.arcs.spans, chunk.filters, strict=True
        ):
            if label_filter:
                relations.labels[span] = label_filter.restrict_relations(relations.labels[span])
            set_tree(sentence, head_list[span], relations.labels[span])
        return heads, relations

    def _create_results(self, chunk: _TaggedChunk, trees: _Trees) -> list[ParseResult]:
        heads, (labels, probabilities) = self._set_trees(chunk, trees, is_constrained=False)
        matrices, root_offsets = trees.arcs.split_matrices(), trees.root_offsets.tolist()
        results = [
            ParseResult(
                sentence=chunk.sentences[index],
                arc_scores=matrices[index],
                heads=heads[span],
                relations=RelationPredictions(labels[span], probabilities[span]),
                tag_probabilities=chunk.tag_probabilities[span],
                labeller=self._labeller,
                features=trees.features,
                feature_offsets=(span.start, root_offsets[index]),
                label_filter=chunk.filters[index],
            )
            for index, span in enumerate(trees.arcs.spans)
        ]
        return restore_order(results, chunk.indices)


def _count_packed_columns(column: str, label_count: int) -> int:
    return min(
        label_count, {"upos": label_count, "feats": 1, "lemma": LEMMA_CANDIDATE_COUNT}[column]
    )


def _select_lemmas(forms: list[str], scripts: NDArray[np.object_]) -> list[str]:
    """Return each form's lemma by the first of its (words, candidates) `scripts` that applies."""

    def apply_other_scripts(index: int) -> str:
        lemmas = (apply_edit_script(script, forms[index]) for script in scripts[index, 1:])
        return next(filter(None, lemmas), unicodedata.normalize("NFC", forms[index]))

    lemmas = map(apply_edit_script, scripts[:, 0].tolist(), forms, strict=True)
    return [lemma or apply_other_scripts(index) for index, lemma in enumerate(lemmas)]
