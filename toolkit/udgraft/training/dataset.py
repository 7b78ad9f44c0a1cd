"""The training set as flat arrays on disk, which the ranks of a node share by memory mapping."""

import random
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from udgraft.data.sources import Sources, TreebankFiles
from udgraft.errors import InputError
from udgraft.io.files import path_exists, read_json, write_atomically, write_json
from udgraft.io.logging import log_warning, logger, track_progress
from udgraft.parser.batching import check_sentence_length, split_into_batches
from udgraft.parser.lemmas import compute_edit_script
from udgraft.parser.metadata import (
    UNKNOWN_LANGUAGE,
    Labels,
    TrainingSource,
    get_text_language,
    hash_sentence,
)
from udgraft.parser.model import TAG_COLUMNS
from udgraft.parser.tokenization import Subwords
from udgraft.runs.recipe import Recipe
from udgraft.treebank.annotation import TEACHER_UPOS, UNSPECIFIED_RELATION, get_confidence
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.labels import validate_labels
from udgraft.treebank.morphing import generate_morphs
from udgraft.treebank.sampling import sample_words
from udgraft.treebank.sentence import BLANK, Row, Sentence
from udgraft.treebank.structure import validate_tree

TARGET_COLUMNS = (*TAG_COLUMNS, "deprel", "head")
MISSING = -100  # The default `ignore_index` of torch's losses.
LENGTH_JITTER = 0.1

_INDEX_FILE, _DEV_FILE = "index.json", "dev.conllu"
_ARRAY_NAMES = ("ids", "word_starts", "vector_rows", "subword_bounds", "word_bounds", "hashes")
_LABEL_COLUMNS = TARGET_COLUMNS[:-1]
_FEATS, _DEPREL, _HEAD = map(TARGET_COLUMNS.index, ("feats", "deprel", "head"))

WordTokenizer = Callable[[Sequence[str], TreebankFiles], Subwords]


class TrainingDataset:
    """The output of `encode_dataset`. The sentences of each source are contiguous."""

    def __init__(self, directory: Path):
        index = read_json(directory / _INDEX_FILE)
        self.labels: Labels = index["labels"]
        self.sources = [TrainingSource(**source) for source in index["sources"]]
        self.gold_sentence_count: int = index["gold_sentences"]
        self.dev_path, self._hashes_path = directory / _DEV_FILE, directory / "hashes.npy"

        def map_array(name: str) -> NDArray[np.int32]:
            try:
                return np.asarray(np.load(directory / f"{name}.npy", mmap_mode="r"))
            except (ValueError, EOFError) as error:
                message = f"{name}.npy is corrupt; delete this directory, and the run recreates it"
                raise InputError(message, directory) from error

        self._token_ids = map_array("ids")  # (subwords,)
        self._word_starts = map_array("word_starts")  # (words,)
        self._vector_rows = map_array("vector_rows")  # (words,), or empty
        self._targets = map_array("targets")  # (words, TARGET_COLUMNS)
        self._subword_bounds = map_array("subword_bounds")  # (sentences + 1,)
        self._word_bounds = map_array("word_bounds")  # (sentences + 1,)
        self.lengths = np.diff(self._subword_bounds)  # (sentences,) in subwords

    def get_subwords(self, indices: NDArray[np.intp]) -> list[Subwords]:
        subword_spans = _get_spans(self._subword_bounds, indices)
        word_spans = _get_spans(self._word_bounds, indices)
        return [
            Subwords(self._token_ids[subwords], self._word_starts[words], self._vector_rows[words])
            for subwords, words in zip(subword_spans, word_spans, strict=True)
        ]

    def get_targets(self, indices: NDArray[np.intp]) -> NDArray[np.int64]:
        """Return (words, TARGET_COLUMNS) for the concatenated sentences at `indices`."""
        return self._targets[_expand_spans(self._word_bounds, indices)].astype(np.int64)

    def get_token_ids(self, indices: NDArray[np.intp]) -> NDArray[np.int32]:
        """Return the subword IDs of the concatenated sentences at `indices`."""
        return self._token_ids[_expand_spans(self._subword_bounds, indices)]

    def select_words(
        self, indices: NDArray[np.intp], word_bounds: NDArray[np.intp], targets: NDArray[np.intp]
    ) -> TrainingDataset:
        """Return the words at `indices` as new sentences with `word_bounds` and `targets`.

        The result has no static vectors, and its `sources` still describe this dataset.
        """
        offsets = np.repeat(self._subword_bounds[:-1], np.diff(self._word_bounds))
        old_bounds = np.append(offsets + self._word_starts, len(self._token_ids))
        new_bounds, dataset = np.append(0, np.diff(old_bounds)[indices].cumsum()), copy(self)
        dataset._token_ids = self._token_ids[_expand_spans(old_bounds, indices)]
        dataset._subword_bounds = new_bounds[word_bounds].astype(np.int32)
        offsets = np.repeat(dataset._subword_bounds[:-1], np.diff(word_bounds))
        dataset._word_starts = new_bounds[:-1].astype(np.int32) - offsets
        dataset._word_bounds = word_bounds.astype(np.int32)
        dataset._vector_rows, dataset._targets = self._vector_rows[:0], targets.astype(np.int32)
        dataset.lengths = np.diff(dataset._subword_bounds)
        return dataset

    def collect_subword_ids(self) -> dict[str, set[int]]:
        """Return the distinct token IDs of each language."""
        bounds = self._subword_bounds[np.cumsum([0, *(s.sentences for s in self.sources)])]
        ids: dict[str, set[int]] = {}
        for source, start, end in zip(self.sources, bounds[:-1], bounds[1:], strict=True):
            code = get_text_language(source) or UNKNOWN_LANGUAGE
            ids.setdefault(code, set()).update(np.unique(self._token_ids[start:end]).tolist())
        return ids

    def read_sentence_hashes(self, sources: Sources, recipe: Recipe) -> NDArray[np.uint64]:
        """Return each sentence's hash, from `sources` if an older version encoded the dataset."""
        if path_exists(self._hashes_path):
            return np.load(self._hashes_path)
        sentences = chain(*(_read_training_sentences(files, recipe) for files in sources.train))
        return np.fromiter(map(hash_sentence, sentences), np.uint64)


@dataclass(frozen=True)
class EpochSampler:
    """Epochs of `epoch_size` sentences, or else of exactly `step_count` batches in total.

    The batches depend on the seed, and not on the number of ranks.
    """

    dataset: TrainingDataset
    recipe: Recipe
    epoch_size: int
    step_count: int | None = None

    def sample_batches(self, epoch: int) -> list[NDArray[np.intp]]:
        generator = np.random.default_rng([self.recipe.seed, epoch])
        if self.step_count is None:
            return self._sample_sentences(self.epoch_size, generator)
        epochs = self.recipe.training.epochs
        batch_count = self.step_count * (epoch + 1) // epochs - self.step_count * epoch // epochs
        batches: list[NDArray[np.intp]] = []
        while len(batches) < batch_count:
            batches += self._sample_sentences(len(self.dataset.lengths), generator)
        return batches[:batch_count]

    def _sample_sentences(
        self, count: int, generator: np.random.Generator
    ) -> list[NDArray[np.intp]]:
        settings = self.recipe.training
        sizes = [source.sentences for source in self.dataset.sources]
        indices = sample_sentence_indices(sizes, count, settings.temperature, generator)
        return plan_batches(indices, self.dataset.lengths, settings.batch_subwords, generator)


def sample_sentence_indices(
    sizes: Sequence[int], sample_size: int, temperature: float, generator: np.random.Generator
) -> NDArray[np.intp]:
    """Return about `sample_size` indices, in proportion to `sizes` ** (1 / `temperature`).

    Each source is sampled without replacement until it is exhausted.
    """
    weights = (np.array(sizes) / max(sizes)) ** (1 / temperature)
    quotas = np.rint(sample_size * weights / weights.sum()).astype(int)
    offsets = np.cumsum([0, *sizes[:-1]])
    return np.concatenate(
        [
            offset + np.resize(generator.permutation(size), max(quota, 1))
            for offset, size, quota in zip(offsets, sizes, quotas, strict=True)
            if size
        ]
    )


def plan_batches(
    indices: NDArray[np.intp],
    lengths: NDArray[np.integer],
    max_subwords: int,
    generator: np.random.Generator,
) -> list[NDArray[np.intp]]:
    """Group `indices` by approximate length into batches of `max_subwords`, and shuffle those."""
    jitter = generator.uniform(1 - LENGTH_JITTER, 1 + LENGTH_JITTER, len(indices))
    order = indices[np.argsort(lengths[indices] * jitter)]
    batches = split_into_batches(order, lengths, max_subwords)
    return [batches[index] for index in generator.permutation(len(batches))]


def encode_dataset(
    directory: Path,
    sources: Sources,
    tokenize_words: WordTokenizer,
    initial_labels: Labels | None,
    recipe: Recipe,
) -> None:
    """Validate `sources` and write a `TrainingDataset`. `initial_labels` keep their IDs."""
    builder, records = _DatasetBuilder(tokenize_words), []
    with track_progress("Reading treebanks", len(sources.train)) as advance_progress:
        for treebank in sources.train:
            records.append(
                builder.add_treebank(treebank, _read_training_sentences(treebank, recipe))
            )
            advance_progress(1)
    targets, has_trees = builder.get_targets(), not recipe.data.tags_only
    initial_labels = initial_labels or {}
    if not has_trees:
        targets[:, [_DEPREL, _HEAD]] = MISSING
        initial_labels = initial_labels | {"deprel": []}
    if (targets[:, _HEAD if has_trees else slice(None)] == MISSING).all():
        sentence = next(read_conllu(sources.train[0].paths[0]))
        message = "no heads in the training data; for a tagger alone, set data.tags_only=true"
        message = message if has_trees else "no tags in the training data"
        raise sentence.create_error(message, sentence.words[0])
    _log_missing_targets(targets)

    labels = {
        column: _sort_labels(targets[:, i], [*builder.label_ids[i]], initial_labels.get(column, []))
        for i, column in enumerate(_LABEL_COLUMNS)
    }
    if has_trees and UNSPECIFIED_RELATION not in labels["deprel"]:
        labels["deprel"].append(UNSPECIFIED_RELATION)
    pairs = zip(records, sources.train, strict=True)
    index = {
        "labels": labels,
        "sources": [record.model_dump() for record in records],
        "gold_sentences": sum(r.sentences for r, treebank in pairs if not treebank.is_synthetic),
    }
    dev_sets = (_sample_treebank(treebank, recipe, not has_trees) for treebank in sources.dev)
    with write_atomically(directory) as temporary_path:
        write_json(temporary_path / _INDEX_FILE, index)
        write_conllu(temporary_path / _DEV_FILE, chain.from_iterable(dev_sets))
        _save_array(temporary_path / "targets.npy", targets)
        for name in _ARRAY_NAMES:
            _save_array(temporary_path / f"{name}.npy", np.asarray(getattr(builder, name)))


def _read_training_sentences(treebank: TreebankFiles, recipe: Recipe) -> Iterator[Sentence]:
    """Yield the validated sample of `treebank`, each sentence preceded by its morphed variants."""
    for sentence in _sample_treebank(treebank, recipe, allow_partial=True):
        yield from generate_morphs(sentence, treebank.morph)
        yield sentence


class _DatasetBuilder:
    def __init__(self, tokenize_words: WordTokenizer):
        self._tokenize_words, self._targets = tokenize_words, array("i")
        self.ids, self.word_starts, self.vector_rows = array("i"), array("i"), array("i")
        self.subword_bounds, self.word_bounds = array("q", [0]), array("q", [0])
        self.hashes = array("Q")
        self.label_ids: list[dict[str, int]] = [{} for _ in _LABEL_COLUMNS]

    def get_targets(self) -> NDArray[np.int32]:
        """Return a writable (words, TARGET_COLUMNS) view of the targets."""
        return np.frombuffer(self._targets, np.int32).reshape(-1, len(TARGET_COLUMNS))

    def add_treebank(
        self, treebank: TreebankFiles, sentences: Iterable[Sentence]
    ) -> TrainingSource:
        first_word, first_sentence = len(self.word_starts), len(self.word_bounds)
        has_features, synthetic_count = False, 0
        for sentence in sentences:
            words = sentence.words
            token_ids, word_starts, vector_rows = self._tokenize_words(sentence.forms, treebank)
            synthetic_count += treebank.is_synthetic or sentence.is_synthetic
            self.hashes.append(hash_sentence(sentence))
            self.ids.frombytes(token_ids.tobytes())
            self.word_starts.frombytes(word_starts.tobytes())
            self.vector_rows.frombytes(vector_rows.tobytes())
            self.subword_bounds.append(len(self.ids))
            self.word_bounds.append(len(self.word_starts))
            for word in words:
                if treebank.min_confidence and get_confidence(word) < treebank.min_confidence:
                    word.head = None
                self._add_targets(word)
            has_features = has_features or any(word.feats != BLANK for word in words)
        if not has_features:  # Then `_` means "not annotated" rather than "no features".
            self.get_targets()[first_word:, _FEATS] = MISSING
        return TrainingSource(
            name=treebank.name,
            licence=treebank.licence,
            language=treebank.language,
            sentences=len(self.word_bounds) - first_sentence,
            words=len(self.word_starts) - first_word,
            synthetic_sentences=synthetic_count,
        )

    def _add_targets(self, word: Row) -> None:
        # `graft` clears the FEATS of a word that it retags, since they belonged to the old tag.
        lacks_feats = word.feats == BLANK and (word.upos == BLANK or word.get_misc(TEACHER_UPOS))
        labels = (
            None if word.upos == BLANK else word.upos,
            None if lacks_feats else word.feats,
            None if word.lemma == BLANK else compute_edit_script(word.form, word.lemma),
            None if word.head is None or word.deprel == BLANK else word.deprel,
        )
        for label, ids in zip(labels, self.label_ids, strict=True):
            self._targets.append(MISSING if label is None else ids.setdefault(label, len(ids)))
        self._targets.append(MISSING if word.head is None else word.head)


def _get_spans(bounds: NDArray[np.integer], indices: NDArray[np.intp]) -> list[slice]:
    return [*map(slice, bounds[indices].tolist(), bounds[indices + 1].tolist(), strict=True)]


def _expand_spans(bounds: NDArray[np.integer], indices: NDArray[np.intp]) -> NDArray[np.int64]:
    """Return every position in the spans at `indices`, in order."""
    starts, lengths = bounds[indices], bounds[indices + 1] - bounds[indices]
    return np.arange(lengths.sum()) + np.repeat(starts - lengths.cumsum() + lengths, lengths)


def _save_array(path: Path, values: NDArray[np.integer]) -> None:
    """Write `values` as a .npy file. Unlike `np.save`, a failed write reports its errno."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(values))
        file.write(values.data)


def _sample_treebank(
    treebank: TreebankFiles, recipe: Recipe, allow_partial: bool
) -> Iterator[Sentence]:
    """Yield a seeded sample of `treebank`, and validate all of its sentences."""
    stream = chain(*(_read_valid_sentences(path, recipe, allow_partial) for path in treebank.paths))
    sentences = islice(stream, treebank.max_sentences)
    if treebank.max_words is None:
        yield from sentences
    else:
        generator = random.Random(f"{recipe.seed} {treebank.name}")
        yield from sample_words(sentences, treebank.max_words, generator)
    deque(stream, maxlen=0)  # `validate_labels` raises at the end of a file.


def _read_valid_sentences(path: Path, recipe: Recipe, allow_partial: bool) -> Iterator[Sentence]:
    sentence_count = skipped_count = 0
    for sentence in validate_labels(read_conllu(path), recipe.data.custom_labels):
        sentence_count += 1
        check_sentence_length(sentence)
        validate_tree(sentence, partial=allow_partial)
        if sentence.lacks_text:
            skipped_count += 1
        else:
            yield sentence
    if not sentence_count:
        raise InputError("the treebank file has no sentences", path)
    if skipped_count:
        log_warning(f"{skipped_count:,} sentences without text (FORM is _) are skipped", path)


def _sort_labels(label_ids: NDArray[np.int32], labels: list[str], initial: list[str]) -> list[str]:
    """Return `initial` and then the other `labels` by frequency. Remap `label_ids` in place."""
    is_annotated = label_ids != MISSING
    counts = np.bincount(label_ids[is_annotated], minlength=len(labels))
    by_frequency = [labels[index] for index in np.argsort(-counts, kind="stable") if counts[index]]
    new_ids = {label: index for index, label in enumerate(dict.fromkeys(initial + by_frequency))}
    mapping = np.array([new_ids.get(label, 0) for label in labels])
    label_ids[is_annotated] = mapping[label_ids[is_annotated]]
    return [*new_ids]


def _log_missing_targets(targets: NDArray[np.int32]) -> None:
    counts = zip(TARGET_COLUMNS, (targets == MISSING).sum(axis=0).tolist(), strict=True)
    if summary := ", ".join(f"{column.upper()} {count:,}" for column, count in counts if count):
        logger.info(f"Missing or low-confidence targets, of {len(targets):,} words: {summary}.")
