"""Splitting of multiword tokens: known tokens by lookup, and unknown tokens by affix patterns."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from pydantic import BaseModel

from udgraft.text.analyser import Analyser
from udgraft.text.tokenization import (
    get_common_prefix_length,
    lowercase_form,
    restore_case_and_apostrophes,
)
from udgraft.text.trained.corrections import (
    Example,
    GoldSegmentation,
    Option,
    Weights,
    fit_weights,
    predict_option,
)

Words = tuple[str, ...]

PRIOR_VARIANCE = 3.0
MIN_STEM_LENGTH = 2
# The prior log-odds of a split, and the increments for a known host and for analyser agreement.
SPLIT_PRIOR = -2.0
KNOWN_HOST_PRIOR = 1.0
ANALYSER_PRIOR = 1.5


class AffixPattern(NamedTuple):
    """Splits `prefix + stem + suffix` into `before`, the host `stem + ending`, and `after`."""

    prefix: str
    before: Words
    suffix: str
    ending: str
    after: Words

    def extract_stem(self, token: str) -> str:
        """Return the stem of `token`, or "" if the pattern does not match."""
        stem = token[len(self.prefix) : len(token) - len(self.suffix)]
        matches = token.startswith(self.prefix) and token.endswith(self.suffix)
        return stem if matches and len(stem) >= MIN_STEM_LENGTH and stem[0].isalnum() else ""


class SplitterParameters(BaseModel):
    seen: dict[str, list[Words]]  # The analyses of each lower-case token, most frequent first.
    patterns: list[AffixPattern]
    weights: Weights


class MultiwordSplitter:
    def __init__(self, parameters: SplitterParameters, word_counts: Mapping[str, int]):
        self.parameters, self._word_counts = parameters, word_counts

    @classmethod
    def from_sentences(
        cls,
        sentences: Sequence[GoldSegmentation],
        word_counts: Mapping[str, int],
        analyser: Analyser | None,
    ) -> MultiwordSplitter:
        """Return a splitter trained on `sentences` and on `word_counts` from raw text."""
        analysis_counts: dict[str, Counter[Words]] = defaultdict(Counter)
        for gold in sentences:
            for form, words in zip(gold.forms, gold.words, strict=True):
                analysis_counts[lowercase_form(form)][tuple(map(lowercase_form, words))] += 1
        seen = {token: [w for w, _ in c.most_common()] for token, c in analysis_counts.items()}
        parameters = SplitterParameters(seen=seen, patterns=_select_patterns(seen), weights={})
        splitter = cls(parameters, word_counts)

        def generate_examples() -> Iterator[Example]:
            for gold in sentences:
                forms = gold.forms
                for index, words in enumerate(gold.words):
                    token, expected = (
                        lowercase_form(forms[index]),
                        tuple(map(lowercase_form, words)),
                    )
                    if len(seen[token]) > 1:
                        options = splitter._featurize_known_token(forms, index)
                        yield Example([*options.values()], [*options].index(expected))
                    # Unknown tokens are rare ones, so each token type has a total weight of 1.
                    options = splitter._featurize_unknown_token(forms, index, analyser)
                    if len(options) > 1 and expected in options:
                        weight = 1 / analysis_counts[token].total()
                        yield Example([*options.values()], [*options].index(expected), weight)

        parameters.weights = fit_weights(generate_examples(), PRIOR_VARIANCE)
        return splitter

    def split_token(self, forms: Sequence[str], index: int, analyser: Analyser | None) -> list[str]:
        """Return the words of `forms[index]`. An unknown, unsplit token goes to `analyser`."""
        form = forms[index]
        analyses = self.parameters.seen.get(lowercase_form(form))
        if analyses and len(analyses) == 1:
            words = analyses[0]
        else:
            options = (
                self._featurize_known_token(forms, index)
                if analyses
                else self._featurize_unknown_token(forms, index, analyser)
            )
            words = [*options][predict_option([*options.values()], self.parameters.weights)]
        if len(words) > 1:
            return restore_case_and_apostrophes(form, words)
        return analyser.split(form) if analyser and not analyses else [form]

    # The feature strings below are the keys of stored weights and must not change.
    def _featurize_known_token(self, forms: Sequence[str], index: int) -> dict[Words, Option]:
        """Return an option for each analysis of an ambiguous token, such as French `des`."""
        previous = lowercase_form(forms[index - 1]) if index else ""
        following = _get_next_form(forms, index)
        features = ["", f"capital {forms[index].istitle()} {bool(index)}"]
        features += [f"next {lowercase_form(following)}", f"last {previous}"]
        features += [f"last ends {previous[-length:]}" for length in (1, 2, 3)]
        features += [f"next is {_classify_form(following)}"]
        features += [f"next ends {lowercase_form(following)[-2:]}"]
        return {
            words: Option([f"{'+'.join(words)} {feature}" for feature in features])
            for words in self.parameters.seen[lowercase_form(forms[index])]
        }

    def _featurize_unknown_token(
        self, forms: Sequence[str], index: int, analyser: Analyser | None
    ) -> dict[Words, Option]:
        """Return an option for the unsplit token, and one for each matching affix pattern."""
        token = lowercase_form(forms[index])
        options: dict[Words, Option] = {(token,): Option()}
        for pattern_id, pattern in enumerate(self.parameters.patterns):
            if not (stem := pattern.extract_stem(token)):
                continue
            host = stem + pattern.ending
            host_count, token_count = (self._word_counts.get(form, 0) for form in (host, token))
            # The token itself is excluded, so that in training it is no evidence for its own host.
            is_word = bool(self._tokens_by_word.get(host, set()) - {token})
            ratio = math.log2((host_count + 0.5) / (token_count + 0.5))
            shared = ["", f"word {is_word}", f"counted {bool(host_count)} {bool(token_count)}"]
            shared += [f"ratio over {bound}" for bound in (-6, -4, -2, 0, 2) if ratio > bound]
            shared += [f"longer than {bound}" for bound in (2, 3, 4, 6) if len(stem) > bound]
            shared += [f"next is {_classify_form(_get_next_form(forms, index))}"]
            shared += [f"name {forms[index][0].isupper() and index > 0}"]
            prior = SPLIT_PRIOR + KNOWN_HOST_PRIOR * (is_word or (host_count > 0 and ratio > -4))
            if analyser:
                agrees = host in map(lowercase_form, analyser.split(forms[index]))
                shared.append(f"analyser {agrees}")
                prior += ANALYSER_PRIOR if agrees else -ANALYSER_PRIOR
            affixes = [f"{pattern.prefix}-"] * bool(pattern.prefix)
            affixes += [f"-{pattern.suffix} {pattern.ending}"] * bool(pattern.suffix)
            stem_features = [f"ends {stem[-1]}", f"ends {stem[-2:]}", f"ends {stem[-3:]}"]
            stem_features += [f"starts {stem[0]}", f"starts {stem[:2]}", *shared]
            conjoined = [f"{affix} {feature}" for affix in affixes for feature in stem_features]
            words = (*pattern.before, host, *pattern.after)
            options.setdefault(words, Option([f"pattern {pattern_id}", *shared, *conjoined], prior))
        return options

    @cached_property
    def _tokens_by_word(self) -> dict[str, set[str]]:
        tokens = defaultdict(set)
        for token, analyses in self.parameters.seen.items():
            for word in (word for words in analyses for word in words):
                tokens[word].add(token)
        return tokens


def _select_patterns(analyses: Mapping[str, list[Words]]) -> list[AffixPattern]:
    """Return the most widely shared pattern of each multiword token, most frequent first."""
    candidates = [
        [*_generate_patterns(token, words)]
        for token in analyses
        for words in analyses[token]
        if len(words) > 1
    ]
    counts = Counter(pattern for patterns in candidates for pattern in patterns)
    selected = Counter(
        max(patterns, key=lambda pattern: (counts[pattern], -len(pattern.prefix + pattern.suffix)))
        for patterns in candidates
        if patterns
    )
    return [pattern for pattern, _ in selected.most_common()]


def _generate_patterns(token: str, words: Words) -> Iterator[AffixPattern]:
    """Yield a pattern for each of `words` that can be the host of `token`."""
    for index, host in enumerate(words):
        starts = range(1, len(token)) if index else [0]
        matches = ((get_common_prefix_length(token[start:], host), start) for start in starts)
        length, start = max(matches, default=(0, 0))
        pattern = AffixPattern(
            token[:start], words[:index], token[start + length :], host[length:], words[index + 1 :]
        )
        if length >= MIN_STEM_LENGTH and (pattern.prefix or pattern.suffix):
            yield pattern


def _get_next_form(forms: Sequence[str], index: int) -> str:
    return forms[index + 1] if index + 1 < len(forms) else ""


def _classify_form(form: str) -> str:
    return "name" if form[:1].isupper() else "word" if form[:1].isalnum() else "sign"
