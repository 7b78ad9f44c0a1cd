"""The bigram dependency model: its word encoding, its smoothing and its safetensors file.

P(dependent | head, direction) = (count + a P(dependent)) / (total of head and direction + a),
where `a` is the smoothing weight.

The file has the arrays of `BigramModel`, with `vocabulary` as the UTF-8 bytes of a JSON list. Its
metadata entry `udgraft.bigram` is JSON: the format `version`, a `checksum`, and under `facts` the
smoothing and the likelihood history. Symbol 0 is the root and 1 the unknown word; words follow, the
most frequent first. A key is `larger << 32 | smaller << 1 | (left > right)` of a pair's symbols.
Direction 0 is rightward from the head, and 1 is leftward.
"""

import json
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from udgraft.errors import InputError
from udgraft.io.files import compute_fingerprint, is_special_file, write_atomically
from udgraft.io.versioning import make_corrupt_file_error, read_safetensors_header
from udgraft.kernels import compile_kernel
from udgraft.trees.decode import ArcCells

# Word IDs follow these two symbols, in order of decreasing frequency.
ROOT, UNKNOWN = 0, 1
FIRST_WORD = 2

# The direction of an arc, from head to dependent. The root precedes the first word.
RIGHTWARD, LEFTWARD = 0, 1

FORMAT_VERSION = 1
METADATA_KEY = "udgraft.bigram"  # A single entry, since safetensors writes several in random order.
_FILE_TYPE = "bigram model"


def normalize_form(form: str) -> str:
    return unicodedata.normalize("NFC", form.lower())


@register_jitable
def encode_pair(left: Any, right: Any) -> Any:
    """Return the key of the word IDs `left` and `right` (scalars or arrays), in sentence order.

    One key covers both arcs between the words. Keys sort by the rarer word, so in a sorted table
    the frequent pairs stay in the CPU cache and the pairs of a rare word are adjacent.
    """
    larger_id, smaller_id = np.int64(np.maximum(left, right)), np.minimum(left, right)
    return larger_id << 32 | smaller_id << 1 | (left > right)


@register_jitable
def decode_pair(key: Any) -> tuple[Any, Any]:
    """Return the left and right word IDs of `key`, a scalar or an array."""
    larger_id, smaller_id = key >> 32, (key & 0xFFFFFFFF) >> 1
    swap_offset = (larger_id - smaller_id) * (key & 1)
    return smaller_id + swap_offset, larger_id - swap_offset


def find_keys(
    sorted_keys: NDArray[np.int64], keys: NDArray[np.int64]
) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """Return a mask of the `keys` that occur in `sorted_keys`, and their indices there."""
    indices = np.searchsorted(sorted_keys, keys)
    if not len(sorted_keys):
        return np.zeros(len(keys), bool), indices[:0]
    is_present = sorted_keys.take(indices, mode="clip") == keys
    return is_present, indices[is_present]


class Backoff(NamedTuple):
    """The terms of the smoothing formula that depend on a single word."""

    pseudo_counts: NDArray[np.float64]  # (symbols,), by dependent
    inverse_totals: NDArray[np.float64]  # (symbols, 2), by head and direction


def compute_backoff(
    frequencies: NDArray[np.int64], totals: NDArray[Any], smoothing: float
) -> Backoff:
    unigram_counts = frequencies + 1.0  # Add-one smoothing gives UNKNOWN a nonzero probability.
    unigram_counts[ROOT] = 0
    # With no smoothing, a head without dependents gets probability 0 for each of them.
    divisors = np.maximum(totals + smoothing, np.finfo(np.float64).tiny)
    return Backoff(smoothing * (unigram_counts / unigram_counts.sum()), 1 / divisors)


@register_jitable
def compute_arc_probabilities(
    key: Any, rightward_count: Any, leftward_count: Any, backoff: Backoff
) -> tuple[Any, Any]:
    """Return the rightward and leftward arc probabilities of `key`, a scalar or an array."""
    left, right = decode_pair(key)
    return (
        (rightward_count + backoff.pseudo_counts[right]) * backoff.inverse_totals[left, RIGHTWARD],
        (leftward_count + backoff.pseudo_counts[left]) * backoff.inverse_totals[right, LEFTWARD],
    )


@dataclass(frozen=True)
class IterationMetrics:
    """One iteration's log-likelihoods per word, in nats, over sentences with a possible tree."""

    number: int  # 0 is the initialization
    training: float
    held_out: float | None
    training_without_tree: int
    held_out_without_tree: int


@dataclass(frozen=True, eq=False, repr=False)
class BigramModel:
    """Expected arc counts in the training sentences, and the smoothing weight to apply to them."""

    vocabulary: list[str]  # the words with IDs from FIRST_WORD
    frequencies: NDArray[np.int64]  # (symbols,)
    keys: NDArray[np.int64]  # (pairs,), sorted
    counts: NDArray[np.float32]  # (pairs, 2): expected arcs, by direction
    totals: NDArray[np.floating]  # (symbols, 2): expected dependents, by head and direction
    smoothing: float
    history: list[IterationMetrics]

    def encode_forms(self, forms: Sequence[str]) -> NDArray[np.int64]:
        """Return the word IDs (n,) of `forms`, which index `frequencies` and `totals`."""
        word_ids = [self._ids_by_word.get(normalize_form(form), UNKNOWN) for form in forms]
        return np.array(word_ids, np.int64)

    def arc_scores(self, forms: Sequence[str]) -> NDArray[np.float64]:
        """Return arc log-probabilities (n, n + 1), [dependent, head], with the root in column 0.

        If `smoothing` is positive, all are finite, including the unused self-loop entries.
        """
        cells = ArcCells.from_lengths([len(forms)])
        return self.score_cells(self.encode_forms(forms), cells).reshape(-1, 1 + len(forms))

    def score_cells(self, word_ids: NDArray[np.int64], cells: ArcCells) -> NDArray[np.float64]:
        """Return the log-probability of each of `cells`, whose words have the IDs `word_ids`."""
        arrays = self.keys, self._key_offsets, self.counts, self._backoff
        probabilities = _compute_cell_probabilities(np.append(word_ids, ROOT), cells, *arrays)
        with np.errstate(divide="ignore"):
            return np.log(probabilities)

    def save(self, path: Path) -> None:
        """Write the model to `path` atomically, with a format version and a checksum."""
        check_model_path(path)
        vocabulary = json.dumps(self.vocabulary, ensure_ascii=False).encode()
        arrays: dict[str, NDArray[Any]] = {"vocabulary": np.frombuffer(vocabulary, np.uint8)}
        for name in ("frequencies", "keys", "counts", "totals"):
            arrays[name] = np.ascontiguousarray(getattr(self, name))
        metadata = {"smoothing": self.smoothing, "history": [*map(asdict, self.history)]}
        checksum = _compute_model_checksum(arrays, metadata)
        header = {"version": FORMAT_VERSION, "checksum": checksum, "facts": metadata}
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(arrays, {METADATA_KEY: json.dumps(header)}))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the model at `path`. Raise `InputError` if it is corrupt or has a newer format."""
        header = read_safetensors_header(
            path, METADATA_KEY, _FILE_TYPE, FORMAT_VERSION, version_key="version"
        )
        try:
            arrays, metadata = load_file(path), header["facts"]
            if header["checksum"] != _compute_model_checksum(arrays, metadata):
                raise make_corrupt_file_error(path, _FILE_TYPE)
            return cls(
                vocabulary=json.loads(arrays.pop("vocabulary").tobytes()),
                smoothing=metadata["smoothing"],
                history=[IterationMetrics(**fields) for fields in metadata["history"]],
                **arrays,
            )
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise make_corrupt_file_error(path, _FILE_TYPE) from error

    @cached_property
    def _ids_by_word(self) -> dict[str, int]:
        return {word: word_id for word_id, word in enumerate(self.vocabulary, FIRST_WORD)}

    @cached_property
    def _backoff(self) -> Backoff:
        return compute_backoff(self.frequencies, self.totals, self.smoothing)

    @cached_property
    def _key_offsets(self) -> NDArray[np.intp]:
        """The (symbols + 1,) index of the first of `keys` whose rarer word is each symbol."""
        return self.keys.searchsorted(encode_pair(ROOT, np.arange(len(self.frequencies) + 1)))


@compile_kernel()
def _compute_cell_probabilities(
    word_ids: NDArray[np.int64],
    cells: ArcCells,
    keys: NDArray[np.int64],
    key_offsets: NDArray[np.intp],
    counts: NDArray[np.float32],
    backoff: Backoff,
) -> NDArray[np.float64]:
    """Return the arc probability of each of `cells`. The last of `word_ids` is the root's."""
    probabilities = np.empty(len(cells.heads))
    for cell in range(len(probabilities)):
        head, dependent = cells.heads[cell], cells.dependents[cell]
        left, right = word_ids[min(head, dependent)], word_ids[max(head, dependent)]
        key, direction = encode_pair(left, right), RIGHTWARD if head < dependent else LEFTWARD
        row, end = key_offsets[max(left, right)], key_offsets[max(left, right) + 1]
        row += np.searchsorted(keys[row:end], key)
        count = counts[row, direction] if row < end and keys[row] == key else 0.0
        probabilities[cell] = compute_arc_probabilities(key, count, count, backoff)[direction]
    return probabilities


def check_model_path(path: Path) -> None:
    """Raise `InputError` if `path` is a directory, a stream or a device."""
    if is_special_file(path):
        raise InputError(f"the output path of a bigram model must be a regular file, not {path}")


def _compute_model_checksum(arrays: dict[str, NDArray[Any]], metadata: dict[str, Any]) -> str:
    contents = {
        name: (array.dtype.name, array.shape, zlib.crc32(array.data))
        for name, array in arrays.items()
    }
    return compute_fingerprint([contents, metadata])
