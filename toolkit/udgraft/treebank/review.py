"""The review status of a sentence: whether a person has checked its tree.

A generated tree carries a checksum comment, so an edit is recognised without the original file.
"""

import json
from collections.abc import Collection, Container
from enum import Enum, auto
from functools import lru_cache
from hashlib import sha256
from json.encoder import encode_basestring_ascii
from typing import NamedTuple
from unicodedata import normalize

from udgraft.errors import InputError
from udgraft.treebank.annotation import remove_marks_from_misc, remove_synthetic_marks
from udgraft.treebank.files import get_comment_key
from udgraft.treebank.sentence import BLANK, Sentence, strip_subtype

CHECKED_COMMENT = "checked"
CHECKSUM_COMMENT = "udgraft_checksum"
MARK_COMMENTS = ("synthetic", CHECKSUM_COMMENT, CHECKED_COMMENT)
CHECKSUM_LENGTH = 10

_AFFIRMATIVE_VALUES = ("", "yes", "y", "true")
_VERDICT_BY_ARBORATOR_TAG = {"DONE": True, "IN PROGRESS": False}


class ReviewStatus(Enum):
    UNCHECKED = auto()
    EDITED = auto()  # It has a user's values, but nothing shows that its tree was checked.
    CHECKED = auto()
    UNMARKED = auto()  # A person's tree and a parser's output both look like this.


class Checksums(NamedTuple):
    tree: str  # of FORM, HEAD and the universal relation
    full: str  # of all annotation
    arcs: str  # of HEAD and the universal relation, which short sentences often share


def get_review_status(sentence: Sentence, generated: Container[str] = ()) -> ReviewStatus:
    """Return CHECKED if a person has marked or corrected the tree of `sentence`.

    A change to forms, tags, lemmas or subtypes may be a search and replace, and gives EDITED.
    `generated` has the checksums of generated trees, for a sentence that has lost its comments.
    """
    verdict, stored = read_verdict(sentence), sentence.get_comment(CHECKSUM_COMMENT)
    if verdict or (verdict is None and stored and not sentence.is_synthetic):
        return ReviewStatus.CHECKED
    checksums = compute_checksums(sentence)
    known = stored.split() if stored else generated
    if checksums.full in known:
        return ReviewStatus.UNCHECKED
    if checksums.tree in known or (stored and checksums.arcs in known) or verdict is False:
        return ReviewStatus.EDITED
    if stored:
        return ReviewStatus.CHECKED
    has_marks = sentence.is_synthetic or remove_synthetic_marks(sentence) != sentence
    return ReviewStatus.UNCHECKED if has_marks else ReviewStatus.UNMARKED


def is_checked(sentence: Sentence) -> bool:
    return get_review_status(sentence) is ReviewStatus.CHECKED


def create_unmarked_error(sentence: Sentence, hint: str) -> InputError:
    return sentence.create_error(f"nothing shows whether a person checked this tree; {hint}")


def compute_checksums(sentence: Sentence) -> Checksums:
    """Return checksums that ignore what editors change: comments, spacing and attribute order."""
    # These are JSON arrays, in which only FORM and LEMMA are too varied for a cache.
    tree, labels, arcs, is_synthetic = [], [], [], sentence.is_synthetic
    for word in sentence.words:
        arc = _serialize_arc(word.head, word.deprel)
        misc = remove_marks_from_misc(word.misc, is_synthetic)
        tags = _serialize_tags(word.upos, word.xpos, word.deprel, word.feats, misc)
        tree.append(f"[{encode_basestring_ascii(normalize('NFC', word.form))}, {arc}]")
        labels.append(f"[{encode_basestring_ascii(normalize('NFC', word.lemma))}, {tags}]")
        arcs.append(f"[{arc}]")
    tree_text, label_text, arc_text = (f"[{', '.join(rows)}]" for rows in (tree, labels, arcs))
    texts = tree_text, f"[{tree_text}, {label_text}]", arc_text
    return Checksums(*(sha256(text.encode()).hexdigest()[:CHECKSUM_LENGTH] for text in texts))


def add_checksum(sentence: Sentence) -> Sentence:
    """Record the current annotation of the generated `sentence` in a comment, and return it."""
    remove_comments(sentence, [CHECKSUM_COMMENT])
    sentence.comments.append(f"# {CHECKSUM_COMMENT} = {' '.join(compute_checksums(sentence))}")
    return sentence


def reset_review_status(sentence: Sentence) -> None:
    """Mark a reviewable `sentence` as unchecked, after a parser has replaced its tree."""
    if sentence.get_comment(CHECKSUM_COMMENT) or read_verdict(sentence):
        remove_comments(sentence, [CHECKED_COMMENT])
        if not sentence.is_synthetic:
            sentence.comments.append("# synthetic = parse")
        if read_verdict(sentence):  # An editor's tag, which only this comment overrides.
            sentence.comments.append(f"# {CHECKED_COMMENT} = no")
        add_checksum(sentence)


def remove_review_marks(sentence: Sentence) -> Sentence:
    """Return a copy of `sentence` without udgraft's comments and MISC entries."""
    sentence = remove_synthetic_marks(sentence)
    remove_comments(sentence, MARK_COMMENTS)
    return sentence


def mark_checked(sentence: Sentence) -> Sentence:
    """Return a copy of `sentence` whose only mark is `# checked = yes`."""
    sentence = remove_review_marks(sentence)
    sentence.comments.append(f"# {CHECKED_COMMENT} = yes")
    return sentence


def remove_comments(sentence: Sentence, keys: Collection[str]) -> None:
    sentence.comments = [c for c in sentence.comments if get_comment_key(c).lower() not in keys]


def read_verdict(sentence: Sentence) -> bool | None:
    """Return whether a comment declares `sentence` checked, or None if none declares either."""
    for comment in reversed(sentence.comments):
        if get_comment_key(comment).lower() == CHECKED_COMMENT:
            return comment.partition("=")[2].strip().lower() in _AFFIRMATIVE_VALUES
    tags = sentence.get_comment("tags")
    for tag in reversed(tags.split(",")) if tags else ():
        if tag.strip() in _VERDICT_BY_ARBORATOR_TAG:
            return _VERDICT_BY_ARBORATOR_TAG[tag.strip()]
    return None


@lru_cache(maxsize=2**14)
def _serialize_arc(head: int | None, relation: str) -> str:
    return json.dumps([head, strip_subtype(relation)])[1:-1]


@lru_cache(maxsize=2**14)
def _serialize_tags(upos: str, xpos: str, relation: str, feats: str, misc: str) -> str:
    entries = (entry.removesuffix("=") for entry in f"{feats}|{misc}".split("|"))
    attributes = (normalize("NFC", e) for e in entries if e != BLANK and not e.startswith("Space"))
    return json.dumps([upos, xpos, relation, sorted(attributes)])[1:-1]
