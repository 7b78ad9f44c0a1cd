"""Parsing and application of rule files. docs/morphology.md describes their statements.

A rule is a chain of steps, which are applied in sequence instead of being composed.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import nsmallest
from pathlib import Path
from typing import Any

from udgraft.errors import InputError
from udgraft.io.files import read_lines
from udgraft.text.analyser.transducer import (
    MAX_RESULTS,
    Transducer,
    WeightedStrings,
    compile_expression,
)
from udgraft.treebank.labels import parse_features, parse_upos
from udgraft.treebank.sentence import BLANK, normalize_form

FORMAT_VERSION = 1

_COMMENT = re.compile(r"(^|\s)#(\s.*|#.*)?$|^\s*#.*")
_DEFINITION = re.compile(r"(\w+)\s*=\s*(\S.*)")
_IF_KNOWN = re.compile(r"\sif known$")
_INVALID_SEPARATOR = re.compile(r"(?<=[^\s\d=])[,;]")


@dataclass(frozen=True, slots=True)
class Reading:
    """The analysis of a word form. `feats` is in CoNLL-U notation, with `_` for no features."""

    lemma: str
    upos: str | None = None
    feats: str = BLANK


@dataclass(frozen=True, slots=True)
class RootFilter:
    """A step that accepts only the strings in `roots`."""

    roots: frozenset[str]

    def transduce_string(self, text: str, to_lemma: bool) -> WeightedStrings:
        return {text: 0.0} if text in self.roots else {}


class Reduplication:
    """A step for full reduplication, as in `araw-araw`, which is not a regular relation."""

    def transduce_string(self, text: str, to_lemma: bool) -> WeightedStrings:
        if not to_lemma:
            return {f"{text}-{text}": 0.0}
        half = text[: len(text) // 2]
        return {half: 0.0} if half and text == f"{half}-{half}" else {}


Step = Transducer | RootFilter | Reduplication


@dataclass(frozen=True, slots=True, eq=False)
class Slot:
    """One position in a chain: the union of `steps`, and the identity if `is_optional`."""

    steps: tuple[Step, ...]
    is_optional: bool

    def transduce_string(self, text: str, to_lemma: bool) -> WeightedStrings:
        results = {text: 0.0} if self.is_optional else {}
        for step in self.steps:
            _merge_results(results, step.transduce_string(text, to_lemma), 0.0)
        return results


@dataclass(frozen=True, slots=True)
class Rule:
    chain: tuple[Slot, ...]  # Ordered from the form to the lemma.
    only_if_known: bool
    has_root_filter: bool
    upos: str | None = None
    feats: str = BLANK


class RuleEvaluator:
    """Applies many rules to one string, and memoizes the steps that they share."""

    def __init__(self, text: str, *, to_lemma: bool):
        self._text, self._to_lemma = text, to_lemma
        self._cache: dict[tuple[Slot, str], WeightedStrings] = {}

    def apply_rule(self, rule: Rule) -> WeightedStrings:
        """Return up to `MAX_RESULTS` outputs of `rule`, with their costs."""
        texts = {self._text: 0.0}
        for slot in rule.chain if self._to_lemma else reversed(rule.chain):
            results: WeightedStrings = {}
            for text, cost in texts.items():
                if (slot, text) not in self._cache:
                    self._cache[slot, text] = slot.transduce_string(text, self._to_lemma)
                _merge_results(results, self._cache[slot, text], cost)
            if not results:
                return results
            if len(results) > MAX_RESULTS:
                results = dict(nsmallest(MAX_RESULTS, results.items(), key=lambda item: item[::-1]))
            texts = results
        return texts


class Grammar:
    """The compiled statements of one rule file."""

    def __init__(self, path: Path):
        self.words: dict[str, Reading] = {}
        self.tokens: dict[str, list[str]] = {}
        self.roots: set[str] = set()
        self.rules: list[Rule] = []
        self.splits: list[Rule] = []
        self._expressions: dict[str, Any] = {}
        self._steps: dict[str, Step] = {"doubled": Reduplication()}
        self._slots: dict[str, Slot] = {}
        handlers = {
            "version": self._check_version,
            "define": self._add_definition,
            "roots": self._add_roots,
            "word": self._add_words,
            "rule": self._add_rule,
            "token": self._add_token,
            "split": self._add_split,
        }
        for line_number, statement in _read_statements(path):
            keyword, _, body = statement.partition(" ")
            try:
                if keyword.lower() not in handlers:
                    raise ValueError(f"unknown keyword {keyword!r}; expected {', '.join(handlers)}")
                handlers[keyword.lower()](body)
            except ValueError as error:
                raise InputError(str(error), path, line_number) from None
        if not (self.words or self.tokens or self.roots or self.rules or self.splits):
            raise InputError(
                "the rule file has no word, token, roots, rule or split statement", path
            )

    def _check_version(self, text: str) -> None:
        if text != str(FORMAT_VERSION):
            raise ValueError(f"unsupported version {text!r}; expected version {FORMAT_VERSION}")

    def _add_definition(self, text: str) -> None:
        name, expression = self._parse_definition(text, "define NAME = EXPRESSION")
        if "’" in expression:
            raise ValueError(f"in {name!r}, write ' for ’: forms are normalized before matching")
        self._expressions[name] = compile_expression(expression, self._expressions)
        self._steps[name] = Transducer(self._expressions[name])

    def _add_roots(self, text: str) -> None:
        name, roots = self._parse_definition(text, "roots NAME = ROOT ROOT ...")
        if "=" in roots:
            raise ValueError(f"a root of {name!r} contains '='; is the next statement indented?")
        self._steps[name] = step = RootFilter(frozenset(_split_items(normalize_form(roots))))
        self.roots |= step.roots

    def _add_words(self, text: str) -> None:
        entries, _, tags = text.partition("=>")
        upos, feats = _parse_tags(tags)
        if not entries.split():
            raise ValueError("missing FORM; expected: word FORM FORM=LEMMA ... => UPOS FEATURES")
        for entry in _split_items(entries):
            form, equals, lemma = entry.partition("=")
            if not form or (equals and not lemma):
                raise ValueError(f"{entry!r} is neither FORM nor FORM=LEMMA")
            if normalize_form(form) in self.words:
                raise ValueError(f"the word {form!r} is listed twice")
            self.words[normalize_form(form)] = Reading(lemma or form, upos, feats)

    def _add_token(self, text: str) -> None:
        form, _, words = map(str.strip, text.partition("=>"))
        if len(form.split()) != 1 or not words:
            raise ValueError(f"invalid token {text!r}; expected: token FORM => WORD WORD ...")
        if normalize_form(form) in self.tokens:
            raise ValueError(f"the token {form!r} is listed twice")
        self.tokens[normalize_form(form)] = _split_items(words)

    def _add_rule(self, text: str) -> None:
        chain, _, tags = text.partition("=>")
        self.rules.append(self._parse_rule(chain.strip(), *_parse_tags(tags)))

    def _add_split(self, text: str) -> None:
        self.splits.append(self._parse_rule(text, None, BLANK))

    def _parse_definition(self, text: str, syntax: str) -> tuple[str, str]:
        if not (match := _DEFINITION.fullmatch(text)):
            raise ValueError(f"invalid definition {text[:40]!r}; expected: {syntax}")
        if match[1] in self._steps:
            raise ValueError(f"{match[1]!r} is already defined")
        return match[1], match[2]

    def _parse_rule(self, text: str, upos: str | None, feats: str) -> Rule:
        text, only_if_known = _IF_KNOWN.subn("", text)
        chain = tuple(map(self._get_slot, text.split()))
        if not chain:
            raise ValueError("a rule or split statement requires at least one STEP")
        has_root_filter = any(
            not slot.is_optional and all(isinstance(step, RootFilter) for step in slot.steps)
            for slot in chain
        )
        return Rule(chain, bool(only_if_known), has_root_filter, upos, feats)

    def _get_slot(self, text: str) -> Slot:
        if text not in self._slots:
            steps = tuple(map(self._get_step, text.removesuffix("?").split("|")))
            self._slots[text] = Slot(steps, text.endswith("?"))
        return self._slots[text]

    def _get_step(self, name: str) -> Step:
        """Return the step called `name`, compiling it on first use if it is an affix."""
        if name not in self._steps:
            letters = normalize_form(name.strip("-"))
            if not letters or name.startswith("-") == name.endswith("-"):
                raise ValueError(
                    f"step {name!r} is not defined above, and is no prefix- or -suffix"
                )
            affix = "".join(f"\\{letter}" for letter in letters)
            expression = f".+ '':({affix})" if name[0] == "-" else f"'':({affix}) .+"
            self._steps[name] = Transducer(compile_expression(expression, {}))
        return self._steps[name]


def _merge_results(results: WeightedStrings, others: WeightedStrings, extra_cost: float) -> None:
    """Add `others` to `results` with `extra_cost`, keeping the minimum cost of each string."""
    for text, cost in others.items():
        if text not in results or cost + extra_cost < results[text]:
            results[text] = cost + extra_cost


def _split_items(text: str) -> list[str]:
    if match := _INVALID_SEPARATOR.search(text):
        raise ValueError(f"invalid separator {match[0]!r}; separate items by spaces only")
    return text.split()


def _parse_tags(text: str) -> tuple[str | None, str]:
    items = text.split()
    upos = items.pop(0) if items and "=" not in items[0] else BLANK
    return None if upos == BLANK else parse_upos(upos), parse_features(items)


def _read_statements(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each statement with its first line number. Further-indented lines continue it."""
    first_line_number = first_indent = 0
    items: list[str] = []
    for line_number, raw_line in enumerate(read_lines(path), 1):
        line = _COMMENT.sub("", raw_line.removeprefix("\ufeff").rstrip())
        indent = len(line) - len(line.lstrip())
        if line and not (items and indent > first_indent):
            if items:
                yield first_line_number, " ".join(items)
            first_line_number, first_indent, items = line_number, indent, []
        items += unicodedata.normalize("NFC", line).split()
    if items:
        yield first_line_number, " ".join(items)
