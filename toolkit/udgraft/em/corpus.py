"""Reading CoNLL-U on several ranks into integer arrays, with a training and a held-out split."""

import io
import mmap
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, count, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from udgraft.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from udgraft.em.model import FIRST_WORD, UNKNOWN, normalize_form
from udgraft.errors import InputError
from udgraft.io.files import read_lines, strip_compression_suffix
from udgraft.io.logging import log_warning, track_progress
from udgraft.runs.recipe import EmSettings
from udgraft.treebank.conllu import parse_conllu, read_conllu
from udgraft.treebank.sentence import Sentence
from udgraft.treebank.structure import validate_tree

MAX_SENTENCE_LENGTH = 256  # Inside-outside takes cubic time.
NO_HEAD = NO_SENTENCE = -1

_BLANK_LINE = re.compile(rb"\n[ \t\r]*\n")
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class EmCorpus:
    """Encoded sentences in input order. One that exceeds `MAX_SENTENCE_LENGTH` has length 0."""

    vocabulary: list[str]  # the training sentences' words, with IDs from FIRST_WORD
    frequencies: NDArray[np.int64]  # (symbols,), in the training sentences
    word_ids: NDArray[np.int32]  # (words,): all sentences, concatenated
    heads: NDArray[np.int16]  # (words,)
    starts: NDArray[np.int64]  # (sentences,): offsets into `word_ids`
    lengths: NDArray[np.int64]  # (sentences,)
    training_indices: NDArray[np.int64]
    held_out_indices: NDArray[np.int64]


@dataclass(frozen=True)
class _CorpusShard:
    """The sentences that one rank has read, encoded with a local vocabulary."""

    vocabulary: list[str]  # sorted
    word_ids: NDArray[np.int32]
    heads: NDArray[np.int16]
    lengths: NDArray[np.int64]
    skipped_locations: list[tuple[Path | None, int | None]]


def read_corpus(
    sentences: Iterable[Sentence],
    settings: EmSettings,
    seed: int,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> EmCorpus:
    """Encode each rank's `sentences`, and return their concatenation on all ranks."""
    needs_heads = settings.start == "trees"
    shards = process_group.run_and_gather(lambda: _encode_sentences(sentences, needs_heads))
    if locations := [location for shard in shards for location in shard.skipped_locations]:
        message = f"sentences of over {MAX_SENTENCE_LENGTH} words are skipped"
        log_warning(f"{message}: {len(locations):,} in total", *locations[0])
    words, word_ids = _merge_vocabularies(shards)
    heads = np.concatenate([shard.heads for shard in shards])
    lengths = np.concatenate([shard.lengths for shard in shards])
    indices = np.random.default_rng(seed).permutation(np.flatnonzero(lengths))
    if not len(indices):
        qualifier = f" of at most {MAX_SENTENCE_LENGTH} words" if len(lengths) else ""
        raise InputError(f"the input to EM contains no sentence{qualifier}")
    held_out, training = map(np.sort, np.split(indices, [int(settings.held_out * len(indices))]))
    is_training = np.repeat(np.isin(np.arange(len(lengths)), training), lengths)
    if needs_heads and (heads[is_training] == NO_HEAD).all():
        raise InputError(
            "no training sentence has a HEAD, which --start=trees requires; "
            "parse the text first, or pass --start=random"
        )

    frequencies = np.bincount(word_ids[is_training], minlength=len(words))
    by_frequency = np.argsort(-frequencies, kind="stable")[: np.count_nonzero(frequencies)]
    new_ids = np.full(len(words), UNKNOWN, np.int32)
    new_ids[by_frequency] = FIRST_WORD + np.arange(len(by_frequency))
    return EmCorpus(
        vocabulary=words[by_frequency].tolist(),
        frequencies=np.pad(frequencies[by_frequency], (FIRST_WORD, 0)),
        word_ids=new_ids[word_ids],
        heads=heads,
        starts=np.cumsum(lengths) - lengths,
        lengths=lengths,
        training_indices=training,
        held_out_indices=held_out,
    )


def _encode_sentences(sentences: Iterable[Sentence], needs_heads: bool) -> _CorpusShard:
    ids_by_form: defaultdict[str, int] = defaultdict(count().__next__)
    form_ids, heads, lengths = array("i"), array("h"), array("q")
    skipped_locations = []
    with track_progress("Reading sentences", None) as advance_progress:
        for sentence in sentences:
            if needs_heads:
                validate_tree(sentence, partial=True)
            rows = sentence.words
            if len(rows) > MAX_SENTENCE_LENGTH:
                skipped_locations.append((sentence.path, sentence.line))
                rows = []
            form_ids.extend([ids_by_form[row.form] for row in rows])
            heads.extend(
                [row.head if needs_heads and row.head is not None else NO_HEAD for row in rows]
            )
            lengths.append(len(rows))
            advance_progress(1)
    words, word_ids = _assign_ids([normalize_form(form) for form in ids_by_form])
    return _CorpusShard(
        words.tolist(),
        word_ids[form_ids],
        np.asarray(heads),
        np.asarray(lengths),
        skipped_locations,
    )


def _merge_vocabularies(
    shards: list[_CorpusShard],
) -> tuple[NDArray[np.object_], NDArray[np.int32]]:
    """Return the sorted union of the vocabularies of `shards`, and their word IDs within it."""
    words, merged_ids = _assign_ids([word for shard in shards for word in shard.vocabulary])
    boundaries = np.cumsum([len(shard.vocabulary) for shard in shards[:-1]], dtype=int)
    id_maps = zip(np.split(merged_ids, boundaries), shards, strict=True)
    return words, np.concatenate([id_map[shard.word_ids] for id_map, shard in id_maps])


def _assign_ids(words: list[str]) -> tuple[NDArray[np.object_], NDArray[np.int32]]:
    """Return `np.unique(words, return_inverse=True)`, faster, especially on sorted runs."""
    order = np.array(sorted(range(len(words)), key=words.__getitem__), np.intp)
    sorted_words = np.array(words, object)[order]
    is_first = np.ones(len(words), bool)
    is_first[1:] = sorted_words[1:] != sorted_words[:-1]
    word_ids = np.empty(len(words), np.int32)
    word_ids[order] = np.cumsum(is_first) - 1
    return sorted_words[is_first], word_ids


def read_file_shards(paths: Sequence[Path], process_group: ProcessGroup) -> Iterator[Sentence]:
    """Return this rank's sentences from `paths`, split into byte ranges of about equal size.

    Concatenated in rank order, the shards equal the files. One rank reads a compressed file whole.
    """
    rank, rank_count = process_group.rank, process_group.size
    if rank_count == 1:
        return chain.from_iterable(map(read_conllu, paths))
    sizes, *peer_sizes = process_group.run_and_gather(lambda: [*map(_get_file_size, paths)])
    if any(other_sizes != sizes for other_sizes in peer_sizes):
        raise InputError(
            "the input file sizes differ between ranks; all nodes must share the files"
        )
    byte_range = [sum(sizes) * index // rank_count for index in (rank, rank + 1)]
    readers = []
    for path, size, file_offset in zip(paths, sizes, accumulate(sizes, initial=0), strict=False):
        start, stop = (_find_boundary(path, size, offset - file_offset) for offset in byte_range)
        is_partial = 0 < stop - start < size
        # Error messages report line numbers, so each rank needs the line counts of earlier ranks.
        line_counts = process_group.all_gather(
            _count_lines(path, start, stop) if is_partial and stop < size else 0
        )
        if is_partial:
            first_line = 1 + sum(line_counts[:rank])
            lines = islice(read_lines(path, start, first_line), line_counts[rank] or None)
            readers.append(parse_conllu(lines, path, first_line))
        elif start < stop:
            readers.append(read_conllu(path))
    return chain.from_iterable(readers)


def _get_file_size(path: Path) -> int:
    """Return the size of `path`, or 1 if it is empty or not a regular file, so a rank reads it."""
    try:
        if not path.is_file():
            return 1
        with path.open("rb") as file:
            return max(1, file.seek(0, io.SEEK_END))
    except OSError as error:
        raise InputError(error.strerror or str(error), path) from error


def _find_boundary(path: Path, size: int, offset: int) -> int:
    """Return the first byte offset, at or after `offset`, at which a reader can start."""
    if offset <= 0:
        return 0
    if offset >= size or strip_compression_suffix(path) != path.name:
        return size
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return match.end() if (match := _BLANK_LINE.search(data, offset)) else size


def _count_lines(path: Path, start: int, stop: int) -> int:
    decoder = io.IncrementalNewlineDecoder(None, translate=True)
    with path.open("rb") as file:
        file.seek(start)
        offsets = range(start, stop, _BLOCK_BYTES)
        blocks = (file.read(min(_BLOCK_BYTES, stop - offset)) for offset in offsets)
        return sum(decoder.decode(block.decode("latin-1")).count("\n") for block in blocks)
