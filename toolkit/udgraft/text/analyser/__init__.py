"""Lemmas, features and multiword tokens, by ranking the analyses of a finite-state rule file."""

import math
import unicodedata
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType

from udgraft.rules import find_bundled_or_user_file
from udgraft.text.analyser.grammar import Grammar, Reading, Rule, RuleEvaluator
from udgraft.text.analyser.transducer import MAX_CHARACTERS
from udgraft.text.tokenization import restore_case_and_apostrophes
from udgraft.treebank.sentence import BLANK, Sentence, normalize_form

CACHE_SIZE = 100_000
WORD_BOUNDARY = "+"
# The number of candidate lemmas of a form whose paradigms are looked up in the word counts.
MAX_CANDIDATES = 32
# A host that is rarer than this, relative to its token, is likely a typo or a foreign word.
MIN_HOST_FREQUENCY_RATIO = 0.02

_CAPITALIZING_PUNCTUATION = frozenset('.!?:…"“‘«„(—')


def find_rule_file(name_or_file: str) -> Path:
    """Return the path of a bundled rule file, such as `tagalog`, or of a user's file."""
    return find_bundled_or_user_file(name_or_file, ".rules")


class Analyser:
    """Analyses words with a grammar, and ranks analyses by counts of lower-case words."""

    def __init__(self, grammar: Grammar, word_counts: Mapping[str, int]):
        self._grammar, self._word_counts = grammar, word_counts
        memoize = lru_cache(CACHE_SIZE)
        self._get_best_reading = memoize(self._find_best_reading)
        self._get_best_split = memoize(self._find_best_split)
        self._get_paradigm = memoize(self._find_paradigm)

    @classmethod
    def load(cls, name_or_file: str, words: Mapping[str, int] = MappingProxyType({})) -> Analyser:
        """Return an analyser for a rule file. `words` maps lower-case words to their counts."""
        return cls(Grammar(find_rule_file(name_or_file)), words)

    def analyse(self, form: str, starts_sentence: bool | None = None) -> Reading | None:
        """Return the best reading of the syntactic word `form`, or None if there is none.

        A capitalized form is treated as a name if `starts_sentence` is false. If it is None, such
        a form has a reading only if its lemma is listed in the grammar.
        """
        if not 0 < len(form) <= MAX_CHARACTERS:
            return None
        word = normalize_form(form)
        if listed := self._grammar.words.get(word):
            return listed
        is_capitalized = form != form.lower()
        if is_capitalized and starts_sentence is False:
            return None
        reading = self._get_best_reading(word)
        if is_capitalized and starts_sentence is None:
            return reading if self._is_listed(word) else None
        if not reading and is_capitalized and form == form.capitalize():
            return Reading(unicodedata.normalize("NFC", form).lower())
        return reading

    def analyse_sentence(self, sentence: Sentence) -> list[Reading | None]:
        """Return a reading for each word, using positions and PROPN tags to detect names."""
        readings = []
        starts_sentence = True
        is_upper_case = "".join(sentence.forms).isupper()
        for word in sentence.words:
            ignores_case = (starts_sentence or is_upper_case) and word.upos != "PROPN"
            readings.append(self.analyse(word.form, ignores_case))
            if any(map(str.isalnum, word.form)):
                starts_sentence = False
            elif word.form[-1] in _CAPITALIZING_PUNCTUATION:
                starts_sentence = True
        return readings

    def annotate_sentence(self, sentence: Sentence) -> None:
        """Set LEMMA and FEATS, and UPOS where it is blank. An unknown word is its own lemma."""
        for word, analysis in zip(sentence.words, self.analyse_sentence(sentence), strict=True):
            reading = analysis or Reading(word.form)
            word.lemma, word.feats = reading.lemma, reading.feats
            if word.upos == BLANK and reading.upos:
                word.upos = reading.upos

    def split(self, form: str, is_multiword: bool = False) -> list[str]:
        """Return the syntactic words of the token `form` in its letter case, or `[form]`.

        If `is_multiword` is true, the token is split even if its host is unknown.
        """
        if not 0 < len(form) <= MAX_CHARACTERS or WORD_BOUNDARY in form:
            return [form]
        words = self._get_best_split(normalize_form(form), is_multiword)
        return restore_case_and_apostrophes(form, words) if len(words) > 1 else [form]

    def _generate_lemmas(self, word: str) -> Iterator[tuple[Rule, str, float]]:
        """Yield each rule that matches `word`, with a lemma and its cost."""
        evaluator = RuleEvaluator(word, to_lemma=True)
        for rule in self._grammar.rules:
            for lemma, cost in sorted(evaluator.apply_rule(rule).items()):
                if lemma.strip():
                    yield rule, lemma, cost

    def _find_best_reading(self, word: str) -> Reading | None:
        roots = self._grammar.roots
        if word in roots:
            return Reading(word)
        candidates = sorted(self._generate_lemmas(word), key=lambda candidate: candidate[2])
        for rule, lemma, _ in candidates:
            if rule.has_root_filter:
                return Reading(lemma, rule.upos, rule.feats)
        listed = [candidate for candidate in candidates if candidate[1] in roots]
        candidates = (listed or candidates)[:MAX_CANDIDATES]
        is_ambiguous = len({lemma for _, lemma, _ in candidates}) > 1
        best, best_score = None, -math.inf
        for rule, lemma, cost in candidates:
            needs_evidence = rule.only_if_known and lemma not in roots
            form_count = (
                len(self._get_paradigm(lemma) - {word}) if is_ambiguous or needs_evidence else 0
            )
            score = math.log2(1 + form_count) - cost
            if score > best_score and (form_count > 1 or not needs_evidence):
                best, best_score = Reading(lemma, rule.upos, rule.feats), score
        return best

    def _find_paradigm(self, lemma: str) -> frozenset[str]:
        """Return the forms of `lemma` that occur in the word counts."""
        if not self._word_counts:
            return frozenset()
        evaluator = RuleEvaluator(lemma, to_lemma=False)
        forms = {lemma}.union(*map(evaluator.apply_rule, self._grammar.rules))
        return frozenset(form for form in forms if self._word_counts.get(form))

    def _find_best_split(self, token: str, is_multiword: bool) -> list[str]:
        if listed := self._grammar.tokens.get(token):
            return listed
        evaluator = RuleEvaluator(token, to_lemma=True)
        candidates = [
            (rule, words, cost)
            for rule in self._grammar.splits
            for output, cost in sorted(evaluator.apply_rule(rule).items())
            if all(words := output.split(WORD_BOUNDARY))
        ]
        best, best_score = [token], (False, -math.inf)
        if not candidates or (not is_multiword and self._is_listed(token)):
            return best
        min_count = max(1.0, MIN_HOST_FREQUENCY_RATIO * self._word_counts.get(token, 0))
        for rule, words, cost in candidates:
            # The host is the longest word that is not written as a clitic, like -ng or l'.
            host = max(words, key=lambda word: ((word[0] + word[-1]).isalpha(), len(word)))
            count = self._word_counts.get(host, 0)
            is_known = count >= min_count or self._is_listed(host)
            score = is_known, math.log2(1 + count) - cost
            if score > best_score and (is_known or is_multiword or not rule.only_if_known):
                best, best_score = words, score
        return best

    def _is_listed(self, word: str) -> bool:
        """Return whether the grammar lists `word`, or a root from which a rule derives it."""
        roots = self._grammar.roots
        if word in self._grammar.words or word in roots:
            return True
        lemmas = self._generate_lemmas(word)
        return any(rule.has_root_filter or lemma in roots for rule, lemma, _ in lemmas)
