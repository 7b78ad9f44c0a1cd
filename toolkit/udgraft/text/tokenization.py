"""Rule-based tokenization for languages that separate words by spaces."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import regex

from udgraft.text.orthography import (
    APOSTROPHE_LETTERS,
    APOSTROPHE_SIGNS,
    APOSTROPHES,
    HYPHENS,
    Orthography,
    Position,
    fold_word,
)
from udgraft.treebank.sentence import BLANK, Row, Sentence

Span = tuple[int, int]  # The start and end offsets of a token in its text.

ZERO_WIDTH_SPACE = "\u200b"
# An apostrophe opens a quotation only if another closes it within this many characters.
MAX_QUOTATION_CHARACTERS = 300
MAX_CACHED_CHUNK_CHARACTERS = 64
MAX_ORDINAL_DIGITS = 3  # A longer number is a year, which often ends a sentence.

# A chunk is a run of characters between word separators, without the format characters at its
# edges. Only a final joiner or variation tag is retained, because it changes the last letter.
_CHUNK = regex.compile(
    r"""(?V1)
    [^\s\x1c-\x1f[\p{Cf}--\p{Prepended_Concatenation_Mark}]]
    (?: [^\s\x1c-\x1f\u200b]* [^\s\x1c-\x1f\u200b\p{Bidi_Control}\u00ad\u2060\ufeff] )?
    """,
    regex.VERBOSE,
)
# Letters or digits, with their combining marks and zero-width joiners. U+09F7 is a number sign
# that Bengali keyboards produce for the danda.
_LETTER = r"[\p{L}\p{N}\p{M}\u02c2-\u02ff\ua700-\ua721\ua789\ua78a--\u09f7]"
_LETTERS = rf"{_LETTER}[{_LETTER}\p{{Cf}}]*"
# UAX 29 retains these inside a word: middle dots, gershayim, and Armenian intonation marks.
_JOINERS = r"\p{WB=MidLetter}[\p{WB=ALetter}&&\p{P}]\p{WB=ExtendNumLet}--\p{Terminal_Punctuation}"
_ABUGIDA = r"[\p{L}\p{M}--\p{InSC=Other}]"

# The positions at which the treebanks of common source languages split a word with an apostrophe.
_ELISION = r"(?<=^(?:[cdjlmnst]|\w*qu|\w*ll|un|quest)['’])(?=\w)"
_CLITIC_BOUNDARIES = {
    "en": r"(?<=\w)(?=(?:n['’]t|['’](?:s|d|m|re|ve|ll))$)",
} | dict.fromkeys(("ca", "fr", "it"), _ELISION)

# Words whose full stop rarely ends a sentence: titles, initials and vowelless words (Mrs).
_ABBREVIATION = regex.compile(
    r"""
      Prof | Gen | Gov | Sen | Rep | Rev | Hon | Capt | Col | Atty | Engr | Sra | Sta | Sto
    | Mme | Mlle | MM | Dott | vs | cf | [Пп]роф | डॉ | श्री | प्रा
    | (?!I$) \p{Lu}\p{M}*
    | [B-DF-HJ-NP-TV-Z] [b-df-hj-np-tvxz]{1,3}
    """,
    regex.VERBOSE,
)
_ROMAN_NUMERAL = re.compile(r"[IVX]{1,6}")
_APOSTROPHE = re.compile(f"[{APOSTROPHE_SIGNS}]")
_APOSTROPHE_LETTER = re.compile(f"[{APOSTROPHE_LETTERS}]")
_WORD_AFTER = regex.compile(rf"\p{{L}}(?:[{APOSTROPHE_SIGNS}]?[\p{{L}}\p{{M}}]){{0,40}}")
_WORD_BEFORE = regex.compile(
    rf"(?r)(?:[\p{{L}}\p{{M}}][{APOSTROPHE_SIGNS}]?){{0,40}}[\p{{L}}\p{{M}}]"
)
_FIRST_WORD = regex.compile(r"[^\p{L}\p{N} ]{0,4}([\p{L}\p{N}\p{M}]*)")


class EdgeApostrophe(NamedTuple):
    """An apostrophe at the start or the end of a word, which may be a quotation mark."""

    boundary: int  # The offset between the apostrophe and the word.
    position: Position
    word: str  # As typed, with the apostrophe.
    is_paired: bool  # Whether it can open or close a quotation.


def has_clitic_rules(language_code: str) -> bool:
    return language_code in _CLITIC_BOUNDARIES


def find_chunks(text: str) -> list[str]:
    """Return the runs of `text` between whitespace, zero-width spaces and stray format marks."""
    chunks = text.split()
    return chunks if "".join(chunks).isprintable() else _CHUNK.findall(text)


def normalize_line(line: str) -> str:
    """Return `line` in NFC, with one space between chunks and none at either end."""
    return " ".join(find_chunks(unicodedata.normalize("NFC", line)))


def find_whitespace_token_spans(text: str) -> list[Span]:
    return find_token_spans(text.split(), text)


def find_token_spans(forms: Sequence[str], text: str) -> list[Span]:
    """Return the span of each of `forms`, which must occur in `text` in order."""
    spans, end = [], 0
    for form in forms:
        start = text.index(form, end)
        spans.append((start, end := start + len(form)))
    return spans


def get_first_word(chunk: str) -> str:
    """Return the first run of letters or digits in `chunk` after any opening punctuation."""
    match = _FIRST_WORD.match(chunk)
    return match[1] if match else ""


def is_lowercase_word(word: str) -> bool:
    """Return whether `word` starts in lower case, in a script that capitalizes sentences."""
    initial = word.lstrip(APOSTROPHE_LETTERS)[:1]
    return initial.islower() and not "\u10d0" <= initial <= "\u10ff"  # Georgian has no capitals.


def find_edge_apostrophes(
    text: str, known_words: frozenset[str] = frozenset()
) -> list[EdgeApostrophe]:
    """Return the apostrophes at word edges. Those of `known_words` are never paired."""
    edges: list[EdgeApostrophe] = []
    opening_offset, opening_index = None, None
    for match in _APOSTROPHE.finditer(text):
        start, end = match.span()
        before, after = _WORD_BEFORE.match(text, 0, start), _WORD_AFTER.match(text, end)
        is_medial = after and (before or text[start - 1 : start].isdigit())
        # In a script without case, a suffix can follow a closing quote.
        if is_medial and unicodedata.category(text[end]) != "Lo":
            continue
        edge = None
        if is_medial:
            after = None
        elif after:
            edge = EdgeApostrophe(end, "initial", text[start : after.end()], False)
        elif before:
            edge = EdgeApostrophe(start, "final", text[before.start() : end], False)
        if edge and fold_word(edge.word) in known_words:
            pass
        elif after or (text[start - 1 : start] in ("", " ") and text[end : end + 1].strip()):
            opening_offset, opening_index = start, len(edges) if edge else None
        elif opening_offset is not None and start - opening_offset <= MAX_QUOTATION_CHARACTERS:
            if opening_index is not None:
                edges[opening_index] = edges[opening_index]._replace(is_paired=True)
            edge, opening_offset = edge and edge._replace(is_paired=True), None
        if edge:
            edges.append(edge)
    return edges


class Tokenizer:
    """Splits normalized text by the default rules, as modified by `orthography`.

    `clitic_language` is a language code: "en" splits `don't`, and "fr" splits `l'eau`.
    `token_pattern` replaces the pattern that is derived from `orthography`.
    """

    def __init__(
        self,
        orthography: Orthography,
        clitic_language: str = "",
        token_pattern: regex.Pattern[str] | None = None,
    ):
        self._orthography = orthography
        self._pattern = token_pattern or _compile_token_pattern(orthography)
        self._words, self._starters = map(
            frozenset, (orthography.words, orthography.sentence_starters)
        )
        self._abbreviations = {*orthography.abbreviations} if orthography.attaches_full_stop else ()
        self._has_edge_apostrophes = self._words or "'" in orthography.initial + orthography.final
        self._has_clitics = bool(orthography.proclitics or orthography.enclitics)
        boundaries = [_CLITIC_BOUNDARIES.get(clitic_language)]
        if orthography.enclitics:
            boundaries.append(rf"(?<=\w)(?=(?:{_join_alternatives(orthography.enclitics)})$)")
        pattern = "|".join(filter(None, boundaries))
        self._clitic_boundary = regex.compile(pattern, regex.IGNORECASE) if pattern else None
        # A sign such as `:` or `?` ends a word only where it could not introduce or end a sentence.
        signs = _format_class(filter(is_terminal_punctuation, orthography.final))
        self._final_sign = regex.compile(rf"(?<=[\p{{L}}\p{{M}}]){signs}(?= \p{{Ll}}|[,.;])")
        self._has_final_signs = any(map(is_terminal_punctuation, orthography.final))
        self._split_cached = lru_cache(maxsize=2**16)(self._split_chunk)

    def find_tokens(self, text: str) -> list[Span]:
        forms: list[str] = []
        chunks = text.split()
        may_split_words = self._has_clitics and _APOSTROPHE_LETTER.search(text)
        for index, chunk in enumerate(chunks, 1):
            if chunk.isalpha() and not may_split_words:
                forms.append(chunk)
                continue
            is_short = len(chunk) <= MAX_CACHED_CHUNK_CHARACTERS
            forms += (tokens := (self._split_cached if is_short else self._split_chunk)(chunk))
            has_full_stop = tokens[-1] == "." and len(tokens) > 1 and index < len(chunks)
            if has_full_stop and self._includes_full_stop(tokens[-2], chunks[index]):
                forms[-2:] = [f"{tokens[-2]}."]
        spans = find_token_spans(forms, text)
        if self._has_edge_apostrophes or self._has_final_signs:
            return _merge_spans(spans, {*self._find_edge_letters(text)})
        return spans

    def _split_chunk(self, chunk: str) -> list[str]:
        tokens: list[str] = self._pattern.findall(chunk)
        if self._clitic_boundary:
            return [form for token in tokens for form in self._clitic_boundary.split(token)]
        return tokens

    def _includes_full_stop(self, word: str, next_chunk: str) -> bool:
        """Return whether `word` and the full stop after it form an abbreviation or an ordinal."""
        if _ABBREVIATION.fullmatch(word):
            return True
        if self._orthography.has_ordinals and (word.isdecimal() or _ROMAN_NUMERAL.fullmatch(word)):
            if word.isdecimal() and len(word) > MAX_ORDINAL_DIGITS:
                return is_lowercase_word(next_chunk)
        elif not (self._abbreviations and fold_word(word) in self._abbreviations):
            return False
        next_word = get_first_word(next_chunk)
        return is_lowercase_word(next_word) or fold_word(next_word) not in self._starters

    def _find_edge_letters(self, text: str) -> Iterator[int]:
        """Yield each offset that separates a word from a sign that is its first or last letter."""
        orthography = self._orthography
        is_letter_at_both_edges = "'" in orthography.initial and "'" in orthography.final
        for edge in find_edge_apostrophes(text, self._words) if self._has_edge_apostrophes else ():
            is_letter = "'" in getattr(orthography, edge.position) and not edge.is_paired
            if is_letter or is_letter_at_both_edges or fold_word(edge.word) in self._words:
                yield edge.boundary
        if self._has_final_signs:
            yield from (match.start() for match in self._final_sign.finditer(text))


def is_terminal_punctuation(sign: str) -> bool:
    return bool(regex.match(r"\p{Terminal_Punctuation}", sign))


def tokenize_with_rules(text: str, clitic_language: str = "") -> list[Span]:
    """Return the token spans of normalized `text`, without an orthography profile."""
    language = clitic_language if has_clitic_rules(clitic_language) else ""
    return _get_default_tokenizer(language).find_tokens(text)


@cache
def _get_default_tokenizer(clitic_language: str) -> Tokenizer:
    return Tokenizer(Orthography(), clitic_language)


def _compile_token_pattern(orthography: Orthography) -> regex.Pattern[str]:
    """Return the pattern of one token. Apostrophes at word edges are attached afterwards."""
    initial = _format_class(orthography.initial.replace("'", ""))
    medial = _format_class(orthography.medial.replace("'", ""))
    final = _format_class(
        sign for sign in orthography.final if sign != "'" and not is_terminal_punctuation(sign)
    )
    forbidden = orthography.non_letters.replace("'", APOSTROPHES).replace("-", HYPHENS)
    apostrophe = _format_class(APOSTROPHE_SIGNS)
    joiner = _format_class(APOSTROPHE_SIGNS + HYPHENS)
    proclitic = f"(?i:{_join_alternatives(orthography.proclitics)})|" * bool(orthography.proclitics)
    letters = _LETTERS
    if forbidden:
        letters = rf"(?:(?!{_format_class(forbidden)})[{_LETTER}\p{{Cf}}])+"
    return regex.compile(
        rf"""
          (?:https?://|www\.) \S* [\w/]
        | \w[\w.+-]{{0,63}} @ \w[\w-]* (?:\.\w[\w-]*)+ (?<=\.[a-zA-Z]{{2,24}})
        | (?:\p{{L}}\p{{M}}*\.){{2,20}} (?!\w)                        # U.S., i.e.
        | {proclitic}
          (?: {initial}{{1,3}} {apostrophe}? (?=\p{{L}}) )?
          {letters}
          (?: (?!{_format_class(forbidden)})
              (?: {joiner} | [{_JOINERS}]                             # c'hoant, araw-araw
                | (?<=\d) [.,:/] (?=\d)                               # 3.14
                | (?<=[\p{{Cased}}\p{{M}}\d]) {apostrophe}? : {apostrophe}? (?=\p{{Ll}})  # kó:wa
                | (?<=\p{{Lu}}\p{{M}}*) : (?=\p{{Lu}}(?!\p{{Ll}}))
                | (?<={_ABUGIDA}) : (?={_ABUGIDA})                    # typed for the visarga
                | (?<=\p{{Hebrew}}) ["”] (?=\p{{Hebrew}})             # typed for the gershayim
                | (?<!\d) {joiner}? {medial} (?:{medial}|{joiner}){{0,2}}
                  (?!\d | (?<=\p{{Ll}}\p{{Terminal_Punctuation}})\p{{Lu}})
              )
              {letters}
          )*
          (?: [\u0f0b\u0f0c\u05f3]                                    # the tsheg and the geresh
            | (?<!\d) {apostrophe}? {final}{{1,3}} )?
        | \.{{2,}} | -{{2,}} | [!?]+
        | [:\u1361]{{2}} | \|{{2}} | \u104a{{2}}                      # typed for a terminator
        | \p{{Regional_Indicator}}{{2}} \p{{M}}*                      # a flag; \X is slow on these
        | \X \p{{Cf}}*
        """,
        regex.VERBOSE | regex.V1,
    )


def _format_class(signs: Iterable[str]) -> str:
    """Return a pattern that matches one of `signs`. Without signs, it matches no chunk's text."""
    return "[" + ("".join(f"\\U{ord(sign):08x}" for sign in signs) or r"\n") + "]"


def _join_alternatives(words: Iterable[str]) -> str:
    """Return a pattern that matches one of `words`, with any apostrophe or hyphen variant."""
    variants = {"'": APOSTROPHES, "-": HYPHENS}
    return "|".join("".join(_format_class(variants.get(c, c)) for c in word) for word in words)


def _merge_spans(spans: list[Span], offsets: set[int]) -> list[Span]:
    """Return `spans` without the boundaries at `offsets`."""
    if not offsets:
        return spans
    merged: list[Span] = []
    for start, end in spans:
        merged.append((merged.pop()[0], end) if start in offsets else (start, end))
    return merged


def build_sentence(
    text: str, tokens: Sequence[Span], words: Sequence[Sequence[str]] | None = None
) -> Sentence:
    """Return a sentence with `# text` and `SpaceAfter`.

    Token `i` becomes a multiword token if `words[i]` has several items.
    """
    rows: list[Row] = []
    word_count = 0
    for index, (start, end) in enumerate(tokens):
        is_joined = index + 1 < len(tokens) and tokens[index + 1][0] == end
        misc = "SpaceAfter=No" if is_joined else BLANK
        if words and len(forms := words[index]) > 1:
            first_id, word_count = word_count + 1, word_count + len(forms)
            rows.append(Row(f"{first_id}-{word_count}", text[start:end], misc=misc))
            rows += [Row(str(word_id), form) for word_id, form in enumerate(forms, first_id)]
        else:
            word_count += 1
            rows.append(Row(str(word_count), text[start:end], misc=misc))
    return Sentence(rows, [f"# text = {text[tokens[0][0] : tokens[-1][1]] if tokens else ''}"])


def tokenize_line(line: str, *, clitic_language: str = "") -> Sentence:
    """Return `line` as one sentence, tokenized by the rules. Only whitespace is discarded."""
    text = normalize_line(line)
    return build_sentence(text, tokenize_with_rules(text, clitic_language))


def restore_case_and_apostrophes(form: str, words: Sequence[str]) -> list[str]:
    """Return the lower-case `words` of the multiword token `form` with its case and apostrophe."""
    form = unicodedata.normalize("NFC", form)
    restored, offset = [], 0
    for word in words:
        length = get_common_prefix_length(lowercase_form(form[offset:]), word)
        suffix = word[length:].replace("'", "’") if "’" in form else word[length:]
        restored.append(form[offset : offset + length] + suffix)
        offset += length
    if form.isupper() and len(form) > 1:
        return [word.upper() for word in restored]
    if form[0].isupper() and restored[0].islower():  # "Au" becomes "À le".
        restored[0] = restored[0].capitalize()
    return restored


def get_common_prefix_length(first: str, second: str) -> int:
    mismatches = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))


def lowercase_form(form: str) -> str:
    """Return `form` in lower case with ASCII apostrophes, preserving its length."""
    return form.replace("İ", "i").lower().replace("’", "'")
