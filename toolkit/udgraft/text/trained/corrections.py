"""Gold segmentations, and log-linear models that correct the rules' decisions.

A model is conditional over candidate options, with a prior score for each. Those for token and
sentence boundaries are here; `multiword` defines the one for multiword tokens.
"""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from udgraft.errors import InputError
from udgraft.text.boundaries import find_boundary_candidates
from udgraft.text.segmenters import Segmenter
from udgraft.text.tokenization import Span, find_token_spans, normalize_line
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.sentence import Sentence, get_surface_tokens, has_no_space_after

Weights = dict[str, float]

MIN_STORED_WEIGHT = 0.005

MAX_TRAINING_SENTENCES = 10_000
PASSAGE_SENTENCES = 20
# The prior log-odds that the rules are correct, and the prior variances of the feature weights.
RULE_LOG_ODDS = 2.0
TOKEN_BOUNDARY_VARIANCE = 5.0
SENTENCE_BOUNDARY_VARIANCE = 1.5

_CHUNK = regex.compile(r"[^ ]+")
_PIECE = regex.compile(r"n(?=['’]t\b)|(?:(?!n['’]t\b)\p{L}[\p{M}\p{Cf}]*)+|\p{N}+|\X")
_MAX_SHAPE_LENGTH = 5


class Option(NamedTuple):
    features: Sequence[str] = ()
    prior: float = 0.0


class Example(NamedTuple):
    options: Sequence[Option]
    gold_index: int
    weight: float = 1.0


def predict_option(options: Sequence[Option], weights: Mapping[str, float]) -> int:
    """Return the index of the highest-scoring option."""
    scores = [prior + sum(weights.get(name, 0.0) for name in names) for names, prior in options]
    return scores.index(max(scores))


def fit_weights(examples: Iterable[Example], variance: float) -> Weights:
    """Return the maximum a posteriori weights under a Gaussian prior with `variance`."""
    from scipy.optimize import minimize
    from scipy.sparse import csr_array

    feature_ids: dict[str, int] = {}
    columns: list[int] = []
    row_ends, priors, start_rows, gold_rows, example_weights = [0], [], [], [], []
    for example in examples:
        start_rows.append(len(row_ends) - 1)
        gold_rows.append(start_rows[-1] + example.gold_index)
        example_weights.append(example.weight)
        for names, prior in example.options:
            columns += [feature_ids.setdefault(name, len(feature_ids)) for name in names]
            row_ends.append(len(columns))
            priors.append(prior)
    if not feature_ids:
        return {}
    features = csr_array(
        (np.ones(len(columns)), columns, row_ends), (len(priors), len(feature_ids))
    )
    example_of_row = np.repeat(np.arange(len(start_rows)), np.diff([*start_rows, len(priors)]))
    offsets, scale, starts, gold = map(np.array, (priors, example_weights, start_rows, gold_rows))

    def compute_loss(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        scores = features @ weights + offsets  # (options,)
        scores -= np.logaddexp.reduceat(scores, starts)[example_of_row]
        errors = np.exp(scores) * scale[example_of_row]
        errors[gold] -= scale
        loss = weights @ weights / (2 * variance) - scale @ scores[gold]
        return loss, features.T @ errors + weights / variance

    initial = np.zeros(len(feature_ids))
    fitted = minimize(compute_loss, initial, jac=True, method="L-BFGS-B", tol=1e-7).x
    return {
        name: round(weight, 3)
        for name, weight in zip(feature_ids, fitted, strict=True)
        if abs(weight) >= MIN_STORED_WEIGHT
    }


class GoldSegmentation(NamedTuple):
    text: str
    tokens: list[Span]
    words: list[tuple[str, ...]]  # The syntactic words of each token.

    @property
    def forms(self) -> list[str]:
        return [self.text[start:end] for start, end in self.tokens]


class GoldPassage(NamedTuple):
    text: str
    tokens: list[Span]
    starts: set[int]  # The indices of the tokens that start a sentence, excluding 0.


def read_gold_segmentations(paths: Sequence[Path], seed: int) -> list[GoldSegmentation]:
    """Return a reservoir sample of up to `MAX_TRAINING_SENTENCES` sentences, in file order."""
    generator = random.Random(seed)
    sample: list[tuple[int, Sentence]] = []
    sentences = (s for s in chain(*map(read_conllu, paths)) if not s.lacks_text)
    for index, sentence in enumerate(sentences):
        if index < MAX_TRAINING_SENTENCES:
            sample.append((index, sentence))
        elif (slot := generator.randint(0, index)) < MAX_TRAINING_SENTENCES:
            sample[slot] = (index, sentence)
    sample.sort(key=lambda pair: pair[0])
    segmentations = [gold for _, sentence in sample if (gold := extract_segmentation(sentence))]
    if not segmentations:
        message = "pipeline.segmenter=trained requires sentences with text, but the file has none"
        raise InputError(message, paths[0])
    return segmentations


def build_passages(sentences: Sequence[GoldSegmentation]) -> Iterator[GoldPassage]:
    """Yield `sentences` joined into passages, which overlap by one to include every boundary."""
    for start in range(0, len(sentences), PASSAGE_SENTENCES):
        window = sentences[start : start + PASSAGE_SENTENCES + 1]
        text = " ".join(gold.text for gold in window)
        tokens = find_token_spans([form for gold in window for form in gold.forms], text)
        yield GoldPassage(text, tokens, {*accumulate(len(gold.tokens) for gold in window[:-1])})


def fit_token_boundaries(sentences: Sequence[GoldSegmentation], rules: Segmenter) -> Weights:
    def generate_examples() -> Iterator[Example]:
        for text, tokens, _ in build_passages(sentences):
            ends = {end for _, end in tokens}
            for offset, option in _featurize_token_boundaries(text, rules):
                yield Example([Option(), option], offset in ends)

    return fit_weights(generate_examples(), TOKEN_BOUNDARY_VARIANCE)


def predict_tokens(text: str, rules: Segmenter, weights: Weights) -> list[Span]:
    candidates = _featurize_token_boundaries(text, rules)
    offsets = [
        offset for offset, option in candidates if predict_option([Option(), option], weights)
    ]
    offsets += [offset for chunk in _CHUNK.finditer(text) for offset in chunk.span()]
    return [(start, end) for start, end in pairwise(sorted(offsets)) if text[start] != " "]


def fit_sentence_boundaries(sentences: Sequence[GoldSegmentation], rules: Segmenter) -> Weights:
    examples = (
        Example([Option(), option], index in starts)
        for text, tokens, starts in build_passages(sentences)
        for index, option in _featurize_sentence_boundaries(text, tokens, rules)
    )
    return fit_weights(examples, SENTENCE_BOUNDARY_VARIANCE)


def predict_sentence_starts(
    text: str, tokens: Sequence[Span], rules: Segmenter, weights: Weights
) -> list[int]:
    candidates = _featurize_sentence_boundaries(text, tokens, rules)
    return [index for index, option in candidates if predict_option([Option(), option], weights)]


def extract_segmentation(sentence: Sentence) -> GoldSegmentation | None:
    """Return the segmentation of `sentence`, or None if it has a whitespace-only form."""
    tokens, word_forms = get_surface_tokens(sentence), [*map(normalize_line, sentence.forms)]
    forms = [normalize_line(token.form) for token in tokens]
    if not all(forms + word_forms):
        return None
    spaces = ["" if has_no_space_after(token) else " " for token in tokens]
    text = "".join(chain(*zip(forms, spaces, strict=True))).rstrip()
    words = [
        tuple(word_forms[span.start - 1 : span.stop - 1]) if (span := token.span) else (form,)
        for token, form in zip(tokens, forms, strict=True)
    ]
    return GoldSegmentation(text, find_token_spans(forms, text), words)


# The feature strings below are the keys of stored weights and must not change.
def _featurize_token_boundaries(text: str, rules: Segmenter) -> Iterator[tuple[int, Option]]:
    """Yield each offset where letters, digits or symbols are adjacent, with its features."""
    rule_ends = {end for _, end in rules.find_tokens(text)}
    for chunk in _CHUNK.finditer(text):
        if chunk[0].isalpha():
            continue
        pieces = ["", "", *_PIECE.findall(chunk[0]), "", ""]
        shapes = [*map(_get_shape, pieces)]
        words = [piece.lower().replace("’", "'") for piece in pieces]
        offset, next_shape = chunk.start(), _get_shape(text[chunk.end() + 1 : chunk.end() + 2])
        for i in range(3, len(pieces) - 2):  # The boundary precedes piece i.
            offset += len(pieces[i - 1])
            is_rule_end = offset in rule_ends
            classes = f"{is_rule_end} {shapes[i - 1][:1]} {shapes[i][:1]}"
            features = [
                f"kinds {classes}",
                f"around {shapes[i - 2][:1]} {classes} {shapes[i + 1][:1]}",
                f"shapes {is_rule_end} {' '.join(shapes[i - 2 : i + 2])}",
                f"shapes before {shapes[i - 2]} {shapes[i - 1]} {classes}",
                f"before {words[i - 1]} {classes}",
                f"two before {words[i - 2]} {words[i - 1]} {classes}",
                f"after {words[i]} {classes}",
                f"two after {words[i]} {words[i + 1]} {classes}",
                f"repeated {words[i - 1] == words[i + 1] or words[i - 2] == words[i]} {classes}",
            ]
            if not pieces[i + 1]:
                features.append(f"upcoming {next_shape} {classes}")
            yield offset, Option(features, RULE_LOG_ODDS if is_rule_end else -RULE_LOG_ODDS)


def _featurize_sentence_boundaries(
    text: str, tokens: Sequence[Span], rules: Segmenter
) -> Iterator[tuple[int, Option]]:
    """Yield the index of each token that may start a sentence, with its features."""
    has_capitals, rule_starts = not text.islower(), {*rules.find_sentence_starts(text, tokens)}
    for candidate in find_boundary_candidates(text, tokens, rules.orthography.terminators):
        is_rule_end = candidate.next_index in rule_starts
        punctuation, previous_token = candidate.punctuation, candidate.previous_token
        mark = f"{is_rule_end} {'word' if punctuation[0].isalnum() else punctuation}"
        case = _get_shape(candidate.next_word[:1]) if has_capitals else ""
        next_shape = _get_shape(candidate.next_token[0])
        features = [
            f"case {mark} {case} {candidate.has_space}",
            f"marks {mark} {candidate.closing_punctuation} {next_shape} {case}",
            f"shape {mark} {_get_shape(previous_token)} {case}",
            f"before {mark} {previous_token.lower()}",
            f"mark {is_rule_end} {punctuation.lower()} {case}",
            f"after {mark} {candidate.next_word}",
        ]
        yield (
            candidate.next_index,
            Option(features, RULE_LOG_ODDS if is_rule_end else -RULE_LOG_ODDS),
        )


def _get_shape(piece: str) -> str:
    """Return the character class and length of a word, such as `A3` for `Mrs`, or a symbol."""
    if not piece[:1].isalnum():
        return piece.replace("’", "'")
    character_class = "0" if piece[0].isnumeric() else "A" if piece[0].isupper() else "a"
    return f"{character_class}{min(len(piece), _MAX_SHAPE_LENGTH)}"
