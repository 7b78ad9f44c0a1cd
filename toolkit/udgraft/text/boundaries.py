"""Rule-based detection of sentence boundaries in tokenized text."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

from udgraft.text.orthography import Orthography, fold_word
from udgraft.text.tokenization import Span, is_lowercase_word

# The number of quotes, dashes and brackets that may precede the first word of a sentence.
_MAX_LEADING_PUNCTUATION = 4
# The script of a look-alike terminator is that of the text this far before it.
_SCRIPT_CONTEXT_CHARACTERS = 40
_MAX_FINAL_PUNCTUATION = 40

# Unicode omits the Tibetan shads, the Hebrew sof pasuq and the Thai and Khmer section marks, and
# includes the Burmese, Javanese and Balinese commas.
TERMINATORS = r"[\p{Sentence_Terminal}…\u0f0d-\u0f12\u05c3\u0e5a\u0e5b។៕৷--\u104a\ua9c8\u1b5e]"
_TERMINATOR = regex.compile(rf"(?V1){TERMINATORS}+|\u104a{{2}}")
_ARMENIAN = regex.compile(r"\p{Armenian}")
_ETHIOPIC = regex.compile(r"\p{Ethiopic}")
_DANDA_SCRIPT = regex.compile(r"[\p{InSC=Consonant}\p{Ol_Chiki}]")
# What is typed for a terminator that a keyboard lacks, and the letters of the scripts that do so.
_LOOK_ALIKES = {
    ";": regex.compile(r"\p{Greek}"),
    ":": _ARMENIAN,
    "-": regex.compile("[ےں]"),  # Among the Arabic alphabets, only Urdu's has a dash-like stop.
    **dict.fromkeys(("::", "፡፡", ":፡", "፡:"), _ETHIOPIC),
    **dict.fromkeys(("|", "||"), _DANDA_SCRIPT),
}
# The last character of a candidate token.
_BOUNDARY_PUNCTUATION = regex.compile(rf"(?V1)[{TERMINATORS}:;|\-\u1361\u104a]")
_CONTINUATION = regex.compile(rf"(?V1)[{TERMINATORS}\p{{Terminal_Punctuation}}|]")
# These also occur inside words, numbers, names and addresses. Other terminators need no space.
_AMBIGUOUS_TERMINATOR = regex.compile(r"[\p{Sentence_Break=ATerm}!?…;\-]")
_CLOSING_PUNCTUATION = regex.compile(r"""[\p{Pe}\p{Pf}\p{Pi}"']+""")
_OPENING_PUNCTUATION = regex.compile(r"[\p{Ps}\p{Pi}]")
# What may follow a terminator and belong to its sentence: note references, emoji, verse numbers.
_NOTE = regex.compile(
    r"""
      \[ [^\[\]]{1,30} \] | \( \d{1,3} \)
    | [*†‡⁰¹²³⁴-⁹]+ (?=[ ]|$)
    | (?<=\p{L}\p{M}*\.) \d{1,3} (?=[ ]\p{Lu})
    | [ ]? \[ \d{1,3} \] $
    | [ ]? (?: \p{Emoji_Presentation} | \p{Extended_Pictographic}\ufe0f )
    | (?<=[॥|]) [ ]? \d{1,4} [ ]? (?:॥|\|\|)
    """,
    regex.VERBOSE,
)
_NUMBER_PREFIX = regex.compile(r"\p{L}|\p{Lu}\p{Ll}{1,3}|pp|n[or]|art|vol|fig|ca")  # No. 5, p. 12
# A missing space between two sentences, as opposed to `Prof.Smith`, `n!ore` or `java.util.List`.
_MISSING_SPACE = regex.compile(
    r"""
      (?<= (?: (?<![\w.@/])
               (?: \p{Ll}{3,40} | \p{Lu}\p{Ll}{4,40} | [\p{Lo}\p{M}]{4,40} | \p{Hangul}{2,3} ) \.
             | [\p{L}\p{M}]{2} (?: [!?]{1,3} | [»”] \. | [.!?] [»”] ) )
           \p{Cf}{0,3} )
      (?: \p{Lu}\p{Ll} | \p{Lo}[\p{Lo}\p{M}] | \p{Georgian}{2} ) [\p{L}\p{M}]*+ (?! [./(@] \w )
    """,
    regex.VERBOSE,
)
_FINAL_PUNCTUATION = regex.compile(
    r"""(?r)(?:[\p{Pe}\p{Pf}\p{Pi}\p{Cf}"' *†‡⁰¹²³⁴-⁹]|\[\w{1,3}\])*$"""
)
_FINAL_FORMAT_CHARACTERS = regex.compile(r"(?r)(?<=\p{P})\p{Cf}+$")
_ARMENIAN_TERMINATOR = re.compile("[:։](?<=[\u0531-\u0587].)")


class BoundaryCandidate(NamedTuple):
    """A punctuation token that may end a sentence, with its context."""

    previous_token: str
    punctuation: str  # A terminator, colon or semicolon, or an abbreviation with its full stop.
    closing_punctuation: str  # The quotes, brackets and note references after `punctuation`.
    next_token: str
    next_word: str  # The next token that starts with a letter or a digit.
    has_space: bool  # Whether whitespace precedes `next_token`.
    follows_item_number: bool
    next_index: int  # The index of `next_token`.
    is_terminator: bool  # Whether `punctuation` can end a sentence in this script and spacing.


def find_boundary_candidates(
    text: str, tokens: Sequence[Span], extra_terminators: str = ""
) -> Iterator[BoundaryCandidate]:
    """Yield the candidate sentence boundaries among `tokens`, excluding the end of `text`."""
    forms = [text[start:end] for start, end in tokens]
    if not text.isprintable():  # A joiner or a bidi mark can be attached to a terminator.
        forms = [*map(_strip_format_characters, forms)]
    # In Armenian, a dot separates clauses.
    is_dot_terminator = text.isascii() or not _ARMENIAN_TERMINATOR.search(text)

    def has_space_before(index: int) -> bool:
        return tokens[index][0] > tokens[index - 1][1]

    def is_closing_punctuation(index: int) -> bool:
        form = forms[index]
        if not _CLOSING_PUNCTUATION.fullmatch(form):
            return False
        if has_space_before(index):  # French has a space before a closing quote.
            return form in "»)]" and (index + 1 == len(forms) or has_space_before(index + 1))
        is_followed = index + 1 < len(forms) and not has_space_before(index + 1)
        return not (
            is_followed
            and _OPENING_PUNCTUATION.match(form)
            and not _AMBIGUOUS_TERMINATOR.match(forms[index - 1])
            and _TERMINATOR.match(forms[index - 1])
        )

    def skip_closing_punctuation(index: int) -> int:
        while index < len(forms):
            if is_closing_punctuation(index):
                index += 1
            elif note := _NOTE.match(text, tokens[index - 1][1]):
                while index < len(forms) and tokens[index][0] < note.end():
                    index += 1
            else:
                break
        return index

    signs = {*filter(_is_boundary_punctuation, {form[-1] for form in forms}), *extra_terminators}
    sentence_start = next_index = 0
    for index, form in enumerate(forms):
        if form[-1] not in signs or index < next_index:
            continue
        is_extra = form[-1] in extra_terminators and not form[0].isalnum()
        start = tokens[index][0]
        is_terminator = is_extra or _is_terminator(text, start, start + len(form))
        if not (is_terminator or form[-1] in ".:;"):
            continue
        if (next_index := skip_closing_punctuation(index + 1)) == len(forms):
            return
        has_space = has_space_before(next_index)
        if not has_space and (is_extra or _AMBIGUOUS_TERMINATOR.match(form)):
            has_note = forms[next_index - 1] == "]"
            is_terminator &= has_note or bool(_MISSING_SPACE.match(text, tokens[next_index][0]))
        if not is_dot_terminator and form in (".", "\u2024"):
            is_terminator = not _has_script(text, start, _ARMENIAN)
        lookahead = forms[next_index : next_index + _MAX_LEADING_PUNCTUATION + 1]
        previous_token = forms[index - 1] if index else ""
        candidate = BoundaryCandidate(
            previous_token=previous_token,
            punctuation=form,
            closing_punctuation="".join(forms[index + 1 : next_index]),
            next_token=forms[next_index],
            next_word=next(filter(_is_word, lookahead), ""),
            has_space=has_space,
            follows_item_number=index == sentence_start + 1 and previous_token.isdecimal(),
            next_index=next_index,
            is_terminator=is_terminator,
        )
        yield candidate
        if form == ":" or is_sentence_boundary(candidate):
            sentence_start = next_index


def is_sentence_boundary(candidate: BoundaryCandidate, has_capitals: bool = True) -> bool:
    """Return whether the default rules end a sentence at `candidate`.

    A lower-case word can start a sentence only if `has_capitals` is false for the text.
    """
    if not (candidate.is_terminator and _can_start_sentence(candidate, has_capitals)):
        return False
    is_reference = candidate.next_token[0].isdecimal() and _NUMBER_PREFIX.fullmatch(
        candidate.previous_token
    )
    return candidate.punctuation != "." or not (candidate.follows_item_number or is_reference)


def has_sentence_terminator(text: str) -> bool:
    """Return whether `text` ends in a terminator, ignoring closing quotes, brackets and notes."""
    match = _FINAL_PUNCTUATION.match(text, max(0, len(text) - _MAX_FINAL_PUNCTUATION))
    end = match.start() if match else len(text)
    return any(_is_terminator(text, end - length, end) for length in (1, 2) if length <= end)


class BoundaryDetector:
    """Applies the default rules, and the abbreviations and terminators of `orthography`."""

    def __init__(self, orthography: Orthography):
        self._terminators = orthography.terminators
        self._abbreviations = {*orthography.abbreviations}
        self._prefixes = {*orthography.prefix_abbreviations}
        self._starters = {*orthography.sentence_starters}

    def find_sentence_starts(self, text: str, tokens: Sequence[Span]) -> list[int]:
        has_capitals = not text.islower()
        candidates = find_boundary_candidates(text, tokens, self._terminators)
        return [c.next_index for c in candidates if self._is_boundary(c, has_capitals)]

    def _is_boundary(self, candidate: BoundaryCandidate, has_capitals: bool) -> bool:
        punctuation, word = candidate.punctuation, candidate.next_word
        is_attached = punctuation[0].isalnum() and punctuation[-1] == "."
        stem = fold_word(punctuation[:-1] if is_attached else candidate.previous_token)
        if not (is_attached or (punctuation == "." and stem in self._abbreviations)):
            return is_sentence_boundary(candidate, has_capitals)
        if not (candidate.has_space and _can_start_sentence(candidate, True)):
            return False
        # `at 5 p.m. Then` ends a sentence. `e.g. Paris` does not, unless a profile lacks `e.g.`
        is_dotted = punctuation.islower() and "." in stem
        follows_number = candidate.previous_token[-1:].isdecimal()
        can_end = is_dotted and (follows_number or bool(self._starters))
        can_end |= stem in self._abbreviations and not (is_attached and punctuation[0].isupper())
        if can_end and stem not in self._prefixes and word[:1].isupper():
            return True
        return len(word) > 1 and fold_word(word) in self._starters  # A letter may be an initial.


def _can_start_sentence(candidate: BoundaryCandidate, has_capitals: bool) -> bool:
    if _CONTINUATION.match(candidate.next_token):
        return False
    if not candidate.has_space and candidate.punctuation == ":":  # An Armenian case ending.
        return candidate.next_token[0].isupper()
    is_lowercase = has_capitals and is_lowercase_word(candidate.next_word.lstrip("'’‘"))
    # `"Stop!" she said.` continues. The terminator of a script without capitals always ends.
    return not (is_lowercase and (candidate.has_space or candidate.punctuation.isascii()))


@lru_cache(maxsize=2**12)
def _is_boundary_punctuation(character: str) -> bool:
    return bool(_BOUNDARY_PUNCTUATION.match(character))


def _is_terminator(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is a terminator, or is typed for one in its script."""
    form = text[start:end]
    if script := _LOOK_ALIKES.get(form):
        return _has_script(text, start, script) and (form != "-" or text[start - 1] != " ")
    return bool(_TERMINATOR.fullmatch(form))


def _has_script(text: str, end: int, script: regex.Pattern[str]) -> bool:
    return bool(script.search(text, max(0, end - _SCRIPT_CONTEXT_CHARACTERS), end))


def _strip_format_characters(form: str) -> str:
    """Return `form` without the format characters that follow its final punctuation."""
    match = None if form.isprintable() else _FINAL_FORMAT_CHARACTERS.match(form)
    return form[: match.start()] if match else form


def _is_word(form: str) -> bool:
    return form[0].isalnum() or form[-1].isalpha()
