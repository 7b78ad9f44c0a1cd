"""Lemmas as edit scripts, which turns lemmatization into classification (Straka 2018).

A script has five tab-separated fields: casing, prefix length to remove, prefix to add, suffix
length to remove, and suffix to add. If form and lemma share no character, it is casing and lemma.
"""

import unicodedata
from difflib import SequenceMatcher
from functools import lru_cache

# Matching takes quadratic time, and longer forms are not real words.
MAX_MATCH_LENGTH = 200


@lru_cache(maxsize=2**18)
def compute_edit_script(form: str, lemma: str) -> str:
    """Return the script that converts `form` into `lemma`."""
    lemma = unicodedata.normalize("NFC", lemma)
    source, target = _lowercase_text(unicodedata.normalize("NFC", form)), _lowercase_text(lemma)
    casing = _encode_casing(lemma)
    if source == target:
        return f"{casing}\t0\t\t0\t"
    matcher = SequenceMatcher(None, source[:MAX_MATCH_LENGTH], target, autojunk=False)
    start, lemma_start, size = matcher.find_longest_match()
    if not size:
        return f"{casing}\t{target}"
    prefix, suffix = target[:lemma_start], target[lemma_start + size :]
    return f"{casing}\t{start}\t{prefix}\t{len(source) - start - size}\t{suffix}"


@lru_cache(maxsize=2**16)
def apply_edit_script(script: str, form: str) -> str | None:
    """Return the lemma of `form`, or None if `script` would remove all of its characters."""
    casing, *edits = script.split("\t")
    if len(edits) == 1:
        lemma = edits[0]
    else:
        prefix_length, prefix, suffix_length, suffix = edits
        source = _lowercase_text(unicodedata.normalize("NFC", form))
        if int(prefix_length) + int(suffix_length) >= len(source):
            return None
        lemma = prefix + source[int(prefix_length) : len(source) - int(suffix_length)] + suffix
    lowercase = lemma
    for run in casing.split():
        start = int(run[1:])
        tail = lowercase[start:]
        lemma = lemma[:start] + (_uppercase_text(tail) if run[0] == "U" else tail)
    return unicodedata.normalize("NFC", " ".join(filter(None, lemma.strip().split(" ")))) or None


def _encode_casing(lemma: str) -> str:
    """Return the start index of each case run, as in `U0 L1`; negative in the second half."""
    runs = []
    is_uppercase = False
    for index, character in enumerate(lemma):
        if (_lowercase_text(character) != character) != is_uppercase:
            is_uppercase = not is_uppercase
            start = index if index <= len(lemma) // 2 else index - len(lemma)
            runs.append(f"{'U' if is_uppercase else 'L'}{start}")
    return " ".join(runs)


def _lowercase_text(text: str) -> str:
    """Lowercase the characters of `text` that `_uppercase_text` restores, which excludes İ."""
    if text.isascii():
        return text.lower()
    return "".join(c.lower() if len(c.lower()) == 1 and c.lower().upper() == c else c for c in text)


def _uppercase_text(text: str) -> str:
    return "".join(c.upper() if len(c.upper()) == 1 else c for c in text)
