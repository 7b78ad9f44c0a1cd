"""The paired bootstrap over sentences (Koehn, 2004), and the comparison of system files with it.

A test covers one treebank or several pooled.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from udgraft.errors import InputError
from udgraft.evaluation.counts import count_by_sentence
from udgraft.evaluation.scores import FULL_LAS, check_ud_relations
from udgraft.evaluation.segments import align_segments
from udgraft.io.files import strip_compression_suffix
from udgraft.io.logging import log_warning, track_progress
from udgraft.kernels import compile_kernel
from udgraft.treebank.catalogue import get_language_code
from udgraft.treebank.conllu import read_conllu

DEFAULT_SAMPLE_COUNT = 10_000
SIGNIFICANCE_LEVEL = 0.05
MAX_BYTES = 4 << 30

_BLOCK_WEIGHT_COUNT = 1 << 17  # A block of this many weights fits in the CPU cache.
_MIN_BLOCK_SAMPLES = 16

Interval = tuple[float, float]

_GLOB_PATTERNS = ("*", "UD_*/*", "ud/UD_*/*")  # flat directory, UD release, data directory
_TEST_SUFFIX = "-ud-test"


@dataclass(frozen=True)
class Comparison:
    """Two F1 scores in percent and the difference `b - a`, with 95% percentile intervals."""

    a: float
    b: float
    difference: float
    interval: Interval
    p_value: float  # two-sided, and never 0
    a_interval: Interval
    b_interval: Interval


class _TreebankColumns:
    """Two count columns for each system, correct and gold + system, with duplicates stored once."""

    def __init__(self, counts: NDArray[np.integer]):
        sentence_count, system_count, _ = counts.shape
        pairs = np.stack([counts[..., 0], counts[..., 1] + counts[..., 2]], axis=-1)
        columns = pairs.reshape(sentence_count, 2 * system_count).T
        unique: dict[bytes, int] = {}
        indices = [unique.setdefault(column.tobytes(), len(unique)) for column in columns]
        self.column_indices = np.reshape(indices, (system_count, 2))
        columns = columns[np.unique(indices, return_index=True)[1]]
        is_float32_exact = int(columns.max(initial=0)) * sentence_count < 2**24
        dtype: type[np.floating] = np.float32 if is_float32_exact else np.float64
        self.columns = columns.astype(dtype)  # (unique columns, sentences)
        self.sums = self.columns[:, :0]  # (unique columns, samples) after resampling


class BootstrapSamples:
    """The resampled counts of every system on every treebank."""

    def __init__(self, treebanks: Sequence[_TreebankColumns], sample_count: int):
        self._treebanks, self._sample_count = treebanks, sample_count

    def compare(self, a: int, b: int, treebanks: Sequence[int] | None = None) -> Comparison:
        """Compare the systems with indices `a` and `b` on the pooled `treebanks` (default: all)."""
        # Axes: (a or b, correct or gold + system, the original test set and then each sample).
        sums = np.zeros((2, 2, 1 + self._sample_count))
        differing_count = 0
        for index in range(len(self._treebanks)) if treebanks is None else treebanks:
            treebank = self._treebanks[index]
            column_indices = treebank.column_indices[[a, b]]
            counts = treebank.columns[column_indices]
            sums[..., 0] += counts.sum(axis=-1)
            sums[..., 1:] += treebank.sums[column_indices]
            differing_count += int((counts[0] != counts[1]).any(axis=0).sum())
        f1_a, f1_b = 100 * (2 * sums[:, 0] / np.maximum(sums[:, 1], 1))
        differences = f1_b - f1_a
        return Comparison(
            a=float(f1_a[0]),
            b=float(f1_b[0]),
            difference=float(differences[0]),
            interval=_compute_interval(differences[1:]),
            p_value=_compute_p_value(differences[1:], differing_count),
            a_interval=_compute_interval(f1_a[1:]),
            b_interval=_compute_interval(f1_b[1:]),
        )


def bootstrap(
    treebanks: Sequence[NDArray[np.integer]], samples: int = DEFAULT_SAMPLE_COUNT, seed: int = 0
) -> BootstrapSamples:
    """Resample the sentences of each treebank `samples` times, identically for all its systems.

    Each array has the correct, gold and system counts, with shape (sentences, systems, 3). The
    samples depend only on `seed` and on a treebank's index and size, not on the set of systems.
    """
    prepared = [_TreebankColumns(counts) for counts in treebanks]
    sample_bytes = sum(len(treebank.columns) * treebank.columns.itemsize for treebank in prepared)
    max_samples = MAX_BYTES // max(sample_bytes, 1)
    if not 1 <= samples <= max_samples:
        raise InputError(
            f"the number of samples is {samples:,}, but must be from 1 to {max_samples:,} to fit "
            f"in {MAX_BYTES >> 30} GiB"
        )
    seeds = np.random.SeedSequence(seed).spawn(len(prepared))
    for treebank, treebank_seed in zip(prepared, seeds, strict=True):
        treebank.sums = compute_resampled_sums(treebank.columns, samples, treebank_seed)
    return BootstrapSamples(prepared, samples)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted for multiple comparisons (Holm, 1979), in their input order."""
    order = np.argsort(p_values)
    scaled = np.take(p_values, order) * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted.tolist()


def choose_sample_count(comparison_count: int) -> int:
    """Return a sample count at which a Holm-adjusted p-value can reach 0.02."""
    return max(DEFAULT_SAMPLE_COUNT, 100 * comparison_count)


def _compute_interval(values: NDArray[np.float64]) -> Interval:
    low, high = np.quantile(values, [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2])
    return float(low), float(high)


def _compute_p_value(differences: NDArray[np.float64], differing_sentence_count: int) -> float:
    """Return the significance level at which the percentile interval would just include 0."""
    tail_count = min(int((differences <= 0).sum()), int((differences >= 0).sum()))
    p_value = 2 * (tail_count + 1) / (len(differences) + 1)
    # The bootstrap underestimates p for few sentences, so the sign test gives a lower bound.
    return min(1.0, max(p_value, 2.0 ** (1 - differing_sentence_count)))


def compute_resampled_sums(
    columns: NDArray[np.floating], sample_count: int, seed: np.random.SeedSequence
) -> NDArray[np.floating]:
    """Return sums with shape (columns, samples), from `columns` with shape (columns, sentences)."""
    sentence_count = columns.shape[1]
    block_size = max(_BLOCK_WEIGHT_COUNT // max(sentence_count, 1), _MIN_BLOCK_SAMPLES)
    buffer = np.empty((min(block_size, sample_count), sentence_count), columns.dtype)
    sums = np.empty((len(columns), sample_count), columns.dtype)
    state = np.asarray(seed.generate_state(1, np.uint64), np.uint64)
    for start in range(0, sample_count, block_size):
        weights = buffer[: sample_count - start]
        _sample_weights(weights, state)
        sums[:, start : start + block_size] = columns @ weights.T
    return sums


@compile_kernel()
def _sample_weights(weights: NDArray[np.floating], state: NDArray[np.uint64]) -> None:
    """Fill each row of `weights` with uniform multinomial counts, and advance `state`.

    SplitMix64 (Steele et al., 2014) is counter-based, so the loop vectorises, and each output gives
    two indices. With `numpy.random.Generator`, resampling takes over five times as long.
    """
    sentence_count = weights.shape[1]
    pair_count = (sentence_count + 1) // 2
    bound, shift, low_mask = np.uint32(sentence_count), np.uint64(32), np.uint64(0xFFFFFFFF)
    indices = np.empty(2 * pair_count, np.uint32)
    counter = state[0]
    for sample in range(len(weights)):
        for pair in range(pair_count):
            counter += np.uint64(0x9E3779B97F4A7C15)
            bits = (counter ^ (counter >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            bits ^= bits >> np.uint64(31)
            indices[pair] = ((bits >> shift) * bound) >> shift
            indices[pair_count + pair] = ((bits & low_mask) * bound) >> shift
        row = weights[sample]
        row[:] = 0
        for i in range(sentence_count):
            row[indices[i]] += np.float32(1)
    state[0] = counter


@dataclass(frozen=True)
class SignificanceResult:
    metric: str
    treebank: str | None  # None for all treebanks pooled
    sentence_count: int
    system_index: int  # 0 is the baseline
    comparison: Comparison
    holm_p_value: float  # A metric's pooled results and its per-treebank results are two families.


def compare_files(
    treebanks: Mapping[str, Sequence[Path]], metrics: Sequence[str], sample_count: int, seed: int
) -> tuple[list[SignificanceResult], list[str]]:
    """Compare each system with the first. Return the results and any non-UD relations.

    Each value of `treebanks` is the gold file followed by one file for each system. If there are
    non-UD relations, `FULL_LAS` is compared in addition to `metrics`.
    """
    metrics, counts, relations = [*metrics, FULL_LAS], [], set[str]()
    with track_progress("Scoring", len(treebanks)) as advance:
        for files in treebanks.values():
            treebank_counts, treebank_relations = _score_files(files, metrics)
            counts.append(treebank_counts)
            relations |= treebank_relations
            advance(1)
    if not (non_ud_relations := check_ud_relations(relations)):
        metrics.pop()
    columns = [array[:, :, : len(metrics)].reshape(len(array), -1, 3) for array in counts]
    samples = bootstrap(columns, sample_count, seed)

    names, system_indices = list(treebanks), range(1, counts[0].shape[1])
    families: list[dict[str | None, list[int]]] = [{name: [i] for i, name in enumerate(names)}]
    if len(names) > 1:
        families.append({None: list(range(len(names)))})
    comparison_count = len(names) * len(system_indices)
    if 2 * comparison_count / (sample_count + 1) >= SIGNIFICANCE_LEVEL:
        log_warning(
            f"with --samples {sample_count}, {comparison_count:,} comparisons cannot reach a "
            f"Holm-adjusted p-value below {SIGNIFICANCE_LEVEL}"
        )
    results = []
    for metric_index, metric in enumerate(metrics):
        for family in families:
            cases = [(name, system) for name in family for system in system_indices]
            comparisons = [
                samples.compare(metric_index, system * len(metrics) + metric_index, family[name])
                for name, system in cases
            ]
            p_values = apply_holm_correction([comparison.p_value for comparison in comparisons])
            for (name, system), comparison, p in zip(cases, comparisons, p_values, strict=True):
                size = sum(len(counts[i]) for i in family[name])
                results.append(SignificanceResult(metric, name, size, system, comparison, p))
    return results, non_ud_relations


def _score_files(
    files: Sequence[Path], metrics: Sequence[str]
) -> tuple[NDArray[np.int32], set[str]]:
    """Return counts with shape (sentences, systems, `metrics`, 3), and the relations in `files`."""
    if not (gold := list(read_conllu(files[0]))):
        raise InputError("the gold file has no sentences to score", files[0])
    segments = (align_segments(gold, read_conllu(file)) for file in files[1:])
    counts, relations = zip(*(count_by_sentence(pairs, metrics) for pairs in segments), strict=True)
    return np.stack(counts, axis=1), set[str]().union(*relations)


def match_system_files(gold: Path, systems: Sequence[Path]) -> dict[str, list[Path]]:
    """Return the gold file and each system's file, by treebank name.

    The paths must be all files or all directories. Raise `InputError` for an unmatched file, except
    for a gold file with a UD file name, since few systems parse a whole release.
    """
    paths = [gold, *systems]
    if not (directories := [path for path in paths if path.is_dir()]):
        return {_get_treebank_name(gold): paths}
    for path in paths:
        if not path.exists():
            raise InputError("No such directory", path)
        if not path.is_dir():
            hint = "pass only files or only directories"
            raise InputError(f"is a file, but {directories[0]} is a directory; {hint}", path)

    listings = [_list_conllu_files(directory) for directory in paths]
    parsed = {name: files[0] for listing in listings[1:] for name, files in listing.items()}
    unparsed = {name: files[0] for name, files in listings[0].items() if name not in parsed}
    required = parsed | {name: f for name, f in unparsed.items() if not get_language_code(f)}
    for name, file in required.items():
        for directory, listing in zip(paths, listings, strict=True):
            if name not in listing:
                raise InputError(f"no matching file for treebank {name!r} in {directory}", file)
            if len(files := listing[name]) > 1:
                raise InputError(f"duplicate treebank name {name!r}, also in {files[0]}", files[1])
    if skipped_count := sum(_TEST_SUFFIX in file.name.lower() for file in unparsed.values()):
        log_warning(f"test sets without system output are skipped: {skipped_count}", gold)
    return {name: [listing[name][0] for listing in listings] for name in sorted(parsed)}


def _get_treebank_name(file: Path) -> str:
    name = unicodedata.normalize("NFC", strip_compression_suffix(file)).lower()
    return name.removesuffix(".conllu").removesuffix(_TEST_SUFFIX)


def _list_conllu_files(directory: Path) -> dict[str, list[Path]]:
    listing: dict[str, list[Path]] = defaultdict(list)
    for pattern in _GLOB_PATTERNS:
        for file in sorted(directory.glob(pattern)):
            uncompressed = file.with_name(strip_compression_suffix(file))
            is_ignored = file.name.startswith(".") or (
                uncompressed != file and uncompressed.exists()
            )
            if uncompressed.suffix.lower() == ".conllu" and not is_ignored:
                listing[_get_treebank_name(file)].append(file)
    if not listing:
        raise InputError("the directory contains no .conllu files", directory)
    return listing
