"""Detection of line pairs that are not translations, from statistics of the text alone.

Each test gives every line a likelihood in each of a few states, and a hidden Markov model whose
state rarely changes finds the runs. Time is linear in the number of tokens.
"""

import math
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import batched, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from udgraft.io.logging import format_count, log_warning
from udgraft.kernels import compile_kernel

Floats = NDArray[np.floating]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

MAX_CHUNK_LINES = 100_000  # Chunks are screened independently, which bounds memory.
MIN_IDENTICAL_DICE = 0.8

# A single line can be in the other side's language; the other defects come in runs.
LINE_SWITCH_PROBABILITY, RUN_SWITCH_PROBABILITY = 1e-3, 1e-5

LANGUAGE_ITERATIONS = 4
MAX_TOKEN_LOG_ODDS = 3.0
MIN_REFERENCE_LOG_ODDS = 0.2  # The mean over the reference's tokens.

# A function word occurs in at least this fraction of a text's blocks.
BLOCK_TOKENS, MIN_BLOCK_COUNT, MIN_BLOCK_FRACTION = 400, 8, 0.6
FOREIGN_RATE_RATIO = 0.2  # The rate of function words in a foreign run, relative to the text's.
REPETITION_LINES = 20
MIN_FOREIGN_FRACTION = 0.9
FOREIGN_SWITCH_PROBABILITY = 1e-9

MAX_OFFSET = 10
OFFSETS = np.arange(-MAX_OFFSET, MAX_OFFSET + 1)
UNRELATED_LIKELIHOOD = 0.75  # Of the state for larger offsets; the mean over `OFFSETS` is 1.
OUTLIER_PROBABILITY = 0.05
MIN_ALIGNED_POSTERIOR = 0.9
MAX_LEXICON_PAIRS, MAX_LEXICON_TOKENS = 20_000, 300
MIN_COOCCURRENCES, MIN_ASSOCIATION = 4, 0.08
LEXICAL_WEIGHT = 0.5  # Below 1, because the tokens of a line are not independent.

MAX_REPORTED_RUNS = 30

_UNSPACED = r"\p{Line_Break=Complex_Context}"  # Thai, Lao, Khmer, Myanmar and others.
_LETTER = rf"[\p{{L}}\p{{M}}--[{_UNSPACED}\p{{Han}}\p{{Hiragana}}\p{{Katakana}}\p{{Yi}}]]"
# The first five letters of a word, a number, or any other single character.
_TOKEN = regex.compile(rf"(?V1)(?|({_LETTER}{{1,5}}){_LETTER}*|(\d+)|([^\s{_UNSPACED}]))")
_TRIGRAM = regex.compile(rf"{_UNSPACED}{{1,3}}")
_ACCENTS = regex.compile(r"[\u0300-\u036f]+")
_NON_ASCII_DIGIT = regex.compile(r"[^\D0-9]")


class Defect(IntEnum):
    NONE = 0
    BLANK = 1
    IDENTICAL = 2
    TARGET_LANGUAGE = 3
    SOURCE_LANGUAGE = 4
    SHIFTED = 5


DROP_REASONS = {
    Defect.BLANK: "have a blank or corrupt side",
    Defect.IDENTICAL: "have identical or nearly identical sides",
    Defect.TARGET_LANGUAGE: "have a target side in the wrong language",
    Defect.SOURCE_LANGUAGE: "have a source side in the wrong language",
    Defect.SHIFTED: "are in a shifted run",
}


class _Side(NamedTuple):
    tokens: csr_array  # (lines, vocabulary): 1 where the line contains the token
    lengths: Floats  # (lines,) in characters


def find_defects(
    rows: Iterable[Sequence[str]], row_count: int, reference: Sequence[str] = ()
) -> NDArray[np.int8]:
    """Return the (sources, rows) `Defect` of each pair. `row_count` must be positive.

    A row is a target line followed by its line in each source. `reference` is text that is known
    to be in the target language.
    """
    chunk_size = math.ceil(row_count / math.ceil(row_count / MAX_CHUNK_LINES))
    chunks = (zip(*chunk, strict=True) for chunk in batched(rows, chunk_size, strict=False))
    return np.hstack([_screen_chunk(target, sources, reference) for target, *sources in chunks])


def find_runs(defects: NDArray[np.int8], defect: Defect) -> list[range]:
    """Return the index range of each run of `defect`. Only a usable pair ends a run."""
    indices = np.flatnonzero(defects == defect)
    usable_counts = np.cumsum(defects == Defect.NONE)[indices]
    runs = np.split(indices, np.flatnonzero(np.diff(usable_counts)) + 1)
    return [range(run[0], run[-1] + 1) for run in runs if len(run)]


def log_defects(
    defects: NDArray[np.int8],
    paths: Sequence[Path],
    line_numbers: Sequence[Sequence[int]] = (),
) -> None:
    """Log the runs in one source's (rows,) `defects`, with one warning for each type but `BLANK`.

    `paths` are the target and the source. `line_numbers` has each row's line in each of them, if
    a row is not one line.
    """
    for defect in [*Defect][Defect.IDENTICAL :]:
        if not (runs := find_runs(defects, defect)):
            continue
        side = int(defect != Defect.TARGET_LANGUAGE)
        longest = sorted(runs, key=len, reverse=True)[:MAX_REPORTED_RUNS]
        lines = line_numbers[side] if line_numbers else range(1, len(defects) + 1)
        bounds = sorted((lines[run[0]], lines[run[-1]]) for run in longest)
        ranges = ", ".join("-".join(map(str, dict.fromkeys(pair))) for pair in bounds)
        omitted = f" and {len(runs) - len(longest):,} more runs" if len(runs) > len(longest) else ""
        log_warning(
            f"skipped {format_count(int((defects == defect).sum()), 'pair')} with "
            f"{paths[1 - side].name}; lines {ranges}{omitted} {DROP_REASONS[defect]}",
            paths[side],
            bounds[0][0],
        )


def _screen_chunk(
    target: Sequence[str], sources: Sequence[Sequence[str]], reference: Sequence[str]
) -> NDArray[np.int8]:
    """Return the (sources, lines) `Defect` of each pair of a `target` line and a source line."""
    sides, is_word = _index_tokens([target, reference, *sources])
    target_words, reference_words, *source_words = (side.tokens[:, is_word] for side in sides)
    defects = np.zeros((len(sources), target_words.shape[0]), np.int8)
    # A change of domain removes some function words, but not in both directions and everywhere.
    directions = (target_words, reference_words), (reference_words, target_words)
    masks = (_find_foreign_lines(*texts) for texts in directions)
    is_other_language = all(mask.sum() > MIN_FOREIGN_FRACTION * len(mask) for mask in masks)
    is_wrong_target = np.full(target_words.shape[0], is_other_language)
    for row, side, words in zip(defects, sides[2:], source_words, strict=True):
        sizes = (target_words + words).sum(axis=1).clip(min=1)
        row[2 * (target_words * words).sum(axis=1) / sizes >= MIN_IDENTICAL_DICE] = Defect.IDENTICAL
        row[(sides[0].lengths == 0) | (side.lengths == 0)] = Defect.BLANK
        is_swapped, is_wrong = _find_swapped_lines(target_words, words, row == 0, reference_words)
        is_wrong_target |= is_swapped
        is_wrong |= _find_foreign_lines(words, words[~is_wrong & (row == 0)])
        row[is_wrong & (row == 0)] = Defect.SOURCE_LANGUAGE
    is_wrong_target |= _find_foreign_lines(target_words, target_words[~is_wrong_target])
    for row, side in zip(defects, sides[2:], strict=True):
        is_candidate = np.isin(row, (Defect.NONE, Defect.SOURCE_LANGUAGE))
        row[is_wrong_target & is_candidate] = Defect.TARGET_LANGUAGE
        row[_find_shifted_lines(sides[0], side, row == 0) & (row == 0)] = Defect.SHIFTED
    return defects


def _index_tokens(texts: Sequence[Iterable[str]]) -> tuple[list[_Side], Mask]:
    """Return the texts over one vocabulary, and a mask of its tokens that are words or numbers."""
    vocabulary: dict[str, int] = defaultdict(count().__next__)
    columns = []
    for lines in texts:
        token_ids, line_ends, lengths = array("i"), array("q", [0]), array("f")
        for line in map(str.casefold, lines):
            if not line.isascii():
                line = _ACCENTS.sub("", unicodedata.normalize("NFKD", line))
                line = _NON_ASCII_DIGIT.sub(lambda d: str(unicodedata.digit(d[0], 0)), line)
            tokens = _TOKEN.findall(line) + _TRIGRAM.findall(line, overlapped=True)
            token_ids.extend(sorted({vocabulary[token] for token in tokens}))
            line_ends.append(len(token_ids))
            lengths.append(len(line))
        columns.append(((np.ones(len(token_ids), np.float32), token_ids, line_ends), lengths))
    sides = [
        _Side(csr_array(arrays, (len(lengths), len(vocabulary))), np.array(lengths))
        for arrays, lengths in columns
    ]
    return sides, np.array(
        [unicodedata.category(token[0])[0] in "LMN" for token in vocabulary], bool
    )


def _find_swapped_lines(
    target: csr_array, source: csr_array, is_usable: Mask, reference: csr_array
) -> tuple[Mask, Mask]:
    """Return masks of the `target` lines in the source language, and of the converse.

    A naive Bayes classifier is trained on the usable pairs by hard EM, and scores each line with
    that line's counts left out. `reference`, or else the majority, identifies the target class.
    """
    shared = (target * source).multiply(is_usable[:, None])
    lines = vstack([target - shared, source - shared], format="csr")
    line_indices = np.repeat(np.arange(lines.shape[0]), np.diff(lines.indptr))
    is_straight, is_swapped = is_usable, np.zeros_like(is_usable)
    for _ in range(LANGUAGE_ITERATIONS):
        members = np.block([[is_straight, is_swapped], [is_swapped, is_straight]])
        counts = members @ lines  # (classes, vocabulary)
        totals = counts.sum(axis=1, keepdims=True) + 1
        token_odds = _compute_log_odds(counts[:, lines.indices] - members[:, line_indices], totals)
        odds = np.bincount(line_indices, token_odds, lines.shape[0]).reshape(2, -1)
        is_straight = is_usable & (odds[0] > 0) & (odds[1] < 0)
        is_swapped = is_usable & (odds[0] < 0) & (odds[1] > 0)
    orientation = (reference @ _compute_log_odds(counts, totals)).sum() / (reference.nnz + 100)
    if abs(orientation) < MIN_REFERENCE_LOG_ODDS:
        weights = np.linspace(1.2, 0.8, len(is_usable))  # Earlier lines break a tie.
        orientation = weights[is_straight].sum() - weights[is_swapped].sum()
    odds = -odds if orientation < 0 else odds
    return (
        _smooth_log_odds(-odds[0] - 2, LINE_SWITCH_PROBABILITY),
        _smooth_log_odds(odds[1] - 2, LINE_SWITCH_PROBABILITY),
    )


def _compute_log_odds(counts: Floats, totals: Floats) -> Floats:
    """Return each token's clipped log-odds of class 0, from (2, tokens) `counts`."""
    frequencies = counts / totals + 0.5 / totals.mean()
    return np.log(frequencies[0] / frequencies[1]).clip(-MAX_TOKEN_LOG_ODDS, MAX_TOKEN_LOG_ODDS)


def _find_foreign_lines(words: csr_array, model_text: csr_array) -> Mask:
    """Return a mask of the runs of lines in `words` that lack `model_text`'s function words."""
    block_count = model_text.nnz // BLOCK_TOKENS
    if block_count < MIN_BLOCK_COUNT:
        return np.zeros(words.shape[0], bool)
    blocks = map(np.unique, np.array_split(model_text.indices, block_count))
    block_frequencies = np.bincount(np.concatenate([*blocks]), minlength=words.shape[1])
    is_function_word = block_frequencies >= MIN_BLOCK_FRACTION * block_count
    rate = (model_text @ is_function_word).sum() / _count_new_tokens(model_text).sum()
    # The log-ratio of two Poisson likelihoods. Repeated words are not further evidence.
    odds = (words @ is_function_word) * np.log(FOREIGN_RATE_RATIO)
    odds += _count_new_tokens(words) * rate * (1 - FOREIGN_RATE_RATIO)
    return _smooth_log_odds(odds.clip(-6, 2), FOREIGN_SWITCH_PROBABILITY)


def _count_new_tokens(words: csr_array) -> Indices:
    """Return each line's number of tokens that are absent from the `REPETITION_LINES` before it."""
    occurrences = words.tocsc().tocoo()  # Sorted by token, then by line.
    is_new = np.diff(occurrences.col, prepend=-1) > 0
    is_new |= np.diff(occurrences.row, prepend=0) > REPETITION_LINES
    return np.bincount(occurrences.row[is_new], minlength=words.shape[0])


def _smooth_log_odds(log_odds: Floats, switch_probability: float) -> Mask:
    """Return a mask of the lines that are probably defective, given each line's `log_odds`."""
    likelihoods = np.ones((len(log_odds), 2), np.float32)
    likelihoods[:, 1] = np.exp(log_odds.clip(-30, 30))
    return _compute_posteriors(likelihoods, 0, switch_probability)[:, 1] > 0.5


def _find_shifted_lines(target: _Side, source: _Side, is_usable: Mask) -> Mask:
    """Return a mask of the `target` lines whose translation is not on the same line of `source`.

    The first pass uses lengths and equal tokens. The second adds a lexicon, which is estimated at
    the offsets that the first pass found.
    """
    if not is_usable.any():
        return is_usable
    counts = np.array([target.tokens.sum(axis=0), source.tokens.sum(axis=0)])
    translations = np.arange(counts.shape[1])
    recalls = 0.8 * counts.min(axis=0) / counts.max(axis=0).clip(min=1)
    states = _infer_offsets(target, source, is_usable, translations, recalls).argmax(axis=1)

    is_short = np.diff(target.tokens.indptr) <= MAX_LEXICON_TOKENS
    indices = np.flatnonzero(is_usable & is_short & (states < len(OFFSETS)))
    indices = indices[:: len(indices) // MAX_LEXICON_PAIRS + 1]
    targets = target.tokens[indices]
    sources = source.tokens[(indices + OFFSETS[states[indices]]) % len(states)]
    joint = (targets.T @ sources).tocoo()
    target_counts, source_counts = targets.sum(axis=0)[joint.row], sources.sum(axis=0)[joint.col]
    chance_counts = target_counts * source_counts / max(len(indices), 1)
    association = (joint.data - chance_counts) / (target_counts + source_counts)
    entries = np.flatnonzero((joint.data >= MIN_COOCCURRENCES) & (association > MIN_ASSOCIATION))
    entries = entries[np.argsort(-association[entries], kind="stable")]
    token_ids, first_indices = np.unique(joint.row[entries], return_index=True)
    best = entries[first_indices]
    translations[token_ids] = joint.col[best]
    recalls[token_ids] = (joint.data[best] - 1) / (target_counts[best] + 1)
    posteriors = _infer_offsets(target, source, is_usable, translations, recalls)
    return posteriors[:, MAX_OFFSET] < MIN_ALIGNED_POSTERIOR


def _infer_offsets(
    target: _Side, source: _Side, is_usable: Mask, translations: Indices, recalls: Floats
) -> Floats:
    """Return (lines, offsets + 1) posteriors; the last state stands for any larger offset.

    `translations` maps each target token to one source token, and `recalls` has the probability
    that the translation of a line with the former contains the latter.
    """
    line_count, token_count = target.tokens.shape
    chances = (source.tokens.sum(axis=0)[translations] + 0.5) / (line_count + 1)
    odds_ratios = recalls / (1 - recalls) * (1 - chances) / chances
    weights = LEXICAL_WEIGHT * np.log(odds_ratios.clip(1, 400))
    lexicon = csr_array((weights, (np.arange(token_count), translations)), (token_count,) * 2)
    expected_tokens = (target.tokens @ lexicon).sorted_indices()

    # Centred log-lengths follow Student's t with 5 degrees of freedom, around the target's if the
    # lines are translations. Short lines vary more (Gale and Church 1993).
    target_logs, source_logs = (np.log(side.lengths + 5) for side in (target, source))
    target_logs -= target_logs[is_usable].mean()
    source_logs -= source_logs[is_usable].mean()
    total_variance = source_logs[is_usable].var() + 1e-3
    variances = (0.015 + 1.2 / (target.lengths + 5)).clip(max=total_variance)

    likelihoods = np.full((line_count, len(OFFSETS) + 1), UNRELATED_LIKELIHOOD, np.float32)
    scores = likelihoods[:, :-1]
    for column, offset in zip(scores.T, OFFSETS, strict=True):
        indices = (np.arange(line_count) + offset) % line_count
        column[:] = (expected_tokens * source.tokens[indices]).sum(axis=1)
        column += 3 * np.log1p(source_logs[indices] ** 2 / (5 * total_variance))
        column -= 3 * np.log1p((target_logs - source_logs[indices]) ** 2 / (5 * variances))
    np.exp(scores - scores.max(axis=1, keepdims=True), out=scores)
    scores *= (1 - OUTLIER_PROBABILITY) / scores.mean(axis=1, keepdims=True)
    scores += OUTLIER_PROBABILITY
    likelihoods[~is_usable] = 1
    return _compute_posteriors(likelihoods, MAX_OFFSET, RUN_SWITCH_PROBABILITY)


@compile_kernel()
def _compute_posteriors(likelihoods: Floats, start_state: int, switch_probability: float) -> Floats:
    """Return (lines, states) posteriors by forward-backward, with equiprobable state changes."""
    line_count, state_count = likelihoods.shape
    posteriors = np.empty_like(likelihoods)
    message = np.zeros(state_count)
    message[start_state] = 1
    for line in range(line_count):
        message = (message + switch_probability) * likelihoods[line]
        message /= message.sum()
        posteriors[line] = message
    message[:] = 1
    for line in range(line_count - 1, -1, -1):
        joint = posteriors[line] * message
        posteriors[line] = joint / joint.sum()
        message *= likelihoods[line]
        message = message / message.sum() + switch_probability
    return posteriors
