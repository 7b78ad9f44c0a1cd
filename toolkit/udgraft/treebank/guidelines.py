"""UD's language-independent guidelines, which are level 3 of the official validator.

`find_violations` defines the rules for both `GuidelineChecker` and the constrained decoder. It
reads a sentence as a (words, FIELD_COUNT) integer buffer, in the subset of Python that numba can
compile for the decoder. This module imports neither numba nor numpy, so the checker starts at once.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from struct import pack
from typing import Any

from udgraft.errors import InputError
from udgraft.treebank.labels import RELATION_ORDER, TAG_ORDER
from udgraft.treebank.sentence import (
    BLANK,
    ROOT_RELATION,
    Row,
    Sentence,
    has_no_space_after,
    strip_subtype,
)
from udgraft.treebank.structure import is_tree

Tree = Any  # A two-dimensional memoryview or numpy array of int64.

MAX_CHECKED_WORDS = 1000  # Some rules take quadratic time.

# The fields of a word. HEAD is an index from 0, and -1 for the root. EXTERNAL_TAG is the value of
# the feature ExtPos, or else TAG.
HEAD, RELATION, TAG, EXTERNAL_TAG, FLAGS, FIELD_COUNT = range(6)
NEGATIVE, POSSESSIVE, TYPO, NO_SPACE_AFTER, ANNOTATED, OUTER_NSUBJ, OUTER_CSUBJ = (
    1 << bit for bit in range(7)
)
OTHER_TAG = len(TAG_ORDER)  # A blank or non-UD tag, which no rule restricts.

_IDS_BY_TAG = {tag: tag_id for tag_id, tag in enumerate(TAG_ORDER)}
_IDS_BY_RELATION = {relation: index for index, relation in enumerate(RELATION_ORDER)}
_FLAGS_BY_FEATURE = {"Polarity=Neg": NEGATIVE, "Poss=Yes": POSSESSIVE, "Typo=Yes": TYPO}
OUTER_SUBJECT_FLAGS = {"nsubj:outer": OUTER_NSUBJ, "csubj:outer": OUTER_CSUBJ}

_REQUIRED_TAGS = {
    "advmod": "ADJ ADV CCONJ DET PART SYM",
    "aux": "AUX",
    "cop": "AUX DET PRON SYM",
    "det": "DET PRON",
    "expl": "DET PART PRON",
    "goeswith": "X",
    "nummod": "NOUN NUM SYM",
    "punct": "PUNCT",
    "root": " ".join(TAG_ORDER),
}
_EXCLUDED_TAGS = {  # in addition to PUNCT
    "case": "ADJ AUX DET NUM PRON PROPN",
    "cc": "ADJ AUX DET INTJ NOUN NUM PRON PROPN VERB",
    "fixed": "PROPN",
    "mark": "ADJ AUX DET INTJ NOUN NUM PRON PROPN",
}
_ANY_WORD_DEPENDENTS = "conj goeswith punct reparandum"
_ALLOWED_DEPENDENTS = {
    **dict.fromkeys(["case", "clf", "mark"], f"{_ANY_WORD_DEPENDENTS} advmod cc fixed obl"),
    **dict.fromkeys(["aux", "cop"], f"{_ANY_WORD_DEPENDENTS} cc fixed"),
    "det": f"{_ANY_WORD_DEPENDENTS} advmod case cc clf compound det discourse fixed flat obl "
    "parataxis",
    "cc": f"{_ANY_WORD_DEPENDENTS} fixed",
    "fixed": _ANY_WORD_DEPENDENTS,
    "goeswith": "",
    "punct": "punct",
}


def _encode_set(names: str, order: Sequence[str] = RELATION_ORDER) -> int:
    """Return a bit set of the indices in `order` of the space-separated `names`."""
    return sum(1 << order.index(name) for name in names.split())


def _encode_allowed_tags(relation: str) -> int:
    if relation in _REQUIRED_TAGS:
        return _encode_set(_REQUIRED_TAGS[relation], TAG_ORDER) | 1 << OTHER_TAG
    return ~_encode_set(f"PUNCT {_EXCLUDED_TAGS.get(relation, '')}", TAG_ORDER)


# Bit sets, by the index of a relation.
ALLOWED_TAG_SETS = tuple(map(_encode_allowed_tags, RELATION_ORDER))
_DEPENDENT_SETS = tuple(
    _encode_set(_ALLOWED_DEPENDENTS.get(r, " ".join(RELATION_ORDER))) for r in RELATION_ORDER
)
_HEAD_INITIAL = _encode_set("appos conj fixed flat goeswith")
_POSSESSIVE_DEPENDENTS = _encode_set("acl appos nmod")
_NOMINAL_RELATIONS = _encode_set("dislocated expl iobj nmod nsubj obj obl vocative")
_PREDICATE_DEPENDENTS = _encode_set("cop csubj nsubj")
_ORPHAN_HEADS = _encode_set("acl advcl ccomp conj csubj parataxis reparandum root")
_NOMINAL_TAGS = _encode_set("NOUN PRON PROPN", TAG_ORDER)
_NEGATION_TAGS = _encode_set("ADV PART", TAG_ORDER)
_PROPN = _IDS_BY_TAG["PROPN"]
_ADVMOD, _CSUBJ, _DET, _FIXED = map(RELATION_ORDER.index, ["advmod", "csubj", "det", "fixed"])
_NSUBJ, _OBJ, _OBL, _ORPHAN = map(RELATION_ORDER.index, ["nsubj", "obj", "obl", "orphan"])
GOESWITH, _PUNCT, ROOT = map(RELATION_ORDER.index, ["goeswith", "punct", "root"])

# A rule is a bit in the result of `find_violations`. The validator only warns of the last two.
_MESSAGES = (
    "DEPREL must be root if and only if HEAD is 0",
    "DEPREL {word.deprel} does not allow UPOS {word.upos}",
    "DEPREL {word.deprel} requires a head to its left, but HEAD is {word.head}",
    "word {word.head} already has a dependent of the same type as this {word.deprel}",
    "word {word.head} is a {head.deprel}, which cannot have the dependent {word.deprel}",
    "word {word.head} is a nominal and no predicate, so DEPREL must be nmod, not {word.deprel}",
    "DEPREL fixed does not allow a head with UPOS PROPN; use flat",
    "the arc of this punct is non-projective, or makes another arc non-projective",
    "a goeswith must follow the previous part after a space, with no LEMMA or FEATS, and its head "
    "must have Typo=Yes",
    "the head of an orphan should be a conj or a clause, but it is a {head.deprel}",
    "a word other than punctuation separates this fixed from its head",
)
(
    _ROOT_RULE, _TAG_RULE, _DIRECTION_RULE, UNIQUENESS_RULE, _LEAF_RULE, _NOMINAL_RULE,
    _PROPER_NOUN_RULE, _PUNCTUATION_RULE, _GOESWITH_RULE, _ORPHAN_RULE, _FIXED_GAP_RULE,
) = (1 << bit for bit in range(len(_MESSAGES)))  # fmt: skip


def encode_words(words: Sequence[Row]) -> Tree:
    """Return the (words, FIELD_COUNT) buffer of `words`, with the fields from UPOS and FEATS."""
    fields = bytearray().join([_encode_morphology(word.upos, word.feats) for word in words])
    return memoryview(fields).cast("q", (len(words), FIELD_COUNT))


@lru_cache(maxsize=2**16)
def _encode_morphology(upos: str, feats: str) -> bytes:
    features = {*feats.split("|")}
    external = next((f.partition("=")[2] for f in features if f.startswith("ExtPos=")), upos)
    flags = sum(_FLAGS_BY_FEATURE.get(feature, 0) for feature in features)
    tag_ids = (_IDS_BY_TAG.get(tag, OTHER_TAG) for tag in (upos, external))
    return pack(f"{FIELD_COUNT}q", 0, 0, *tag_ids, flags)


def find_violations(tree: Tree, word: int) -> int:
    """Return the bit set of the rules that the arc to the index `word` in `tree` violates."""
    head, relation = tree[word, HEAD], tree[word, RELATION]
    rules = _ROOT_RULE * ((head < 0) != (relation == ROOT))
    if not ALLOWED_TAG_SETS[relation] >> tree[word, EXTERNAL_TAG] & 1:
        rules |= _TAG_RULE * (relation != _ADVMOD or not _has_dependent(tree, word, 1 << GOESWITH))
    if head < 0:
        return rules
    head_relation = tree[head, RELATION]
    if _HEAD_INITIAL >> relation & 1 and head > word:
        rules |= _DIRECTION_RULE
    argument_type = get_argument_type(tree, word)
    if argument_type:
        for other in range(word):
            if tree[other, HEAD] == head and get_argument_type(tree, other) == argument_type:
                rules |= UNIQUENESS_RULE

    allowed = _DEPENDENT_SETS[head_relation]
    if head_relation == _DET and tree[head, FLAGS] & POSSESSIVE:
        allowed |= _POSSESSIVE_DEPENDENTS
    if tree[word, FLAGS] & NEGATIVE and _NEGATION_TAGS >> tree[word, TAG] & 1:
        allowed |= (head_relation != _PUNCT) << _ADVMOD
    if not allowed >> relation & 1:
        rules |= _LEAF_RULE

    if relation == _OBL:
        if _NOMINAL_TAGS >> tree[head, TAG] & 1 and _NOMINAL_RELATIONS >> head_relation & 1:
            rules |= _NOMINAL_RULE * (not _has_dependent(tree, head, _PREDICATE_DEPENDENTS))
    elif relation == _PUNCT:
        rules |= _PUNCTUATION_RULE * _is_invalid_punctuation(tree, word)
    elif relation == _ORPHAN:
        rules |= _ORPHAN_RULE * (not _ORPHAN_HEADS >> head_relation & 1)
    elif relation == _FIXED:
        rules |= _PROPER_NOUN_RULE * (tree[head, EXTERNAL_TAG] == _PROPN)
        for other in range(head + 1, word):
            is_member = tree[other, HEAD] == head and tree[other, RELATION] == _FIXED
            rules |= _FIXED_GAP_RULE * (not is_member and tree[other, RELATION] != _PUNCT)
    elif relation == GOESWITH:
        is_valid = tree[head, FLAGS] & TYPO != 0 and tree[word, FLAGS] & ANNOTATED == 0
        for other in range(head, word):
            is_member = tree[other, HEAD] == head and tree[other, RELATION] == GOESWITH
            is_valid &= (is_member or other == head) and tree[other, FLAGS] & NO_SPACE_AFTER == 0
        rules |= _GOESWITH_RULE * (not is_valid)
    return rules


def get_argument_type(tree: Tree, word: int) -> int:
    """Return 1 for an inner subject and 2 for an object, of which a head has one each, else 0."""
    relation, flags = tree[word, RELATION], tree[word, FLAGS]
    if relation in (_NSUBJ, _CSUBJ):
        return 0 if flags & (OUTER_NSUBJ if relation == _NSUBJ else OUTER_CSUBJ) else 1
    return 2 if relation == _OBJ else 0


def is_ancestor(tree: Tree, ancestor: int, word: int) -> bool:
    """Return whether `word` is `ancestor` or one of its descendants."""
    while word >= 0 and word != ancestor:
        word = tree[word, HEAD]
    return word == ancestor


def _has_dependent(tree: Tree, head: int, relation_set: int) -> bool:
    for word in range(len(tree)):
        if tree[word, HEAD] == head and relation_set >> tree[word, RELATION] & 1:
            return True
    return False


def _is_invalid_punctuation(tree: Tree, word: int) -> bool:
    """Return whether the arc to `word` is non-projective, or alone puts `word` in an arc's gap."""
    head = tree[word, HEAD]
    start, end = min(word, head), max(word, head)
    for other in range(len(tree) if end - start > 1 else 0):
        other_head = tree[other, HEAD]
        is_inside = start < other < end
        if is_inside == (start < other_head < end):
            continue
        if is_inside and not is_ancestor(tree, head, other):
            return True
        is_spanning = min(other, other_head) < word < max(other, other_head)
        if is_spanning and not is_ancestor(tree, other_head, word):
            return True
    return False


RULE_FUNCTIONS = (
    find_violations, get_argument_type, is_ancestor, _has_dependent, _is_invalid_punctuation
)  # fmt: skip


class GuidelineViolation(InputError):
    """An error of level 3."""


class GuidelineWarning(GuidelineViolation):
    """A violation that the official validator reports but accepts."""


class GuidelineChecker:
    """Checks one file's sentences in order, except those that are no trees with UD's relations."""

    def __init__(self) -> None:
        self._has_features = self._has_empty_node = self._has_enhanced_orphan = False

    def find_problems(self, sentence: Sentence) -> Iterator[GuidelineViolation]:
        words = sentence.words
        relation_ids = [_IDS_BY_RELATION.get(strip_subtype(word.deprel), -1) for word in words]
        if -1 in relation_ids or not is_tree(sentence):
            return
        if len(words) > MAX_CHECKED_WORDS:
            message = f"a sentence of over {MAX_CHECKED_WORDS:,} words is not checked"
            yield _create_violation(sentence, words[0], message, is_warning=True)
            return
        self._has_features = self._has_features or any(word.feats != BLANK for word in words)
        tree = encode_words(words)
        for index, word in enumerate(words):
            tree[index, HEAD], tree[index, RELATION] = (word.head or 0) - 1, relation_ids[index]
            tree[index, FLAGS] |= self._get_flags(word)
        for index, word in enumerate(words):
            rules = find_violations(tree, index)
            for bit, template in enumerate(_MESSAGES if rules else ()):
                if rules >> bit & 1:
                    message = template.format(word=word, head=words[tree[index, HEAD]])
                    yield _create_violation(sentence, word, message, 1 << bit >= _ORPHAN_RULE)
        for row in sentence.rows:
            for message in self._find_enhanced_problems(row) if row.deps != BLANK else ():
                yield _create_violation(sentence, row, message, is_warning=False)

    def _get_flags(self, word: Row) -> int:
        flags = OUTER_SUBJECT_FLAGS.get(word.deprel, 0) | TYPO * (not self._has_features)
        if word.misc != BLANK:
            flags |= (OUTER_NSUBJ | OUTER_CSUBJ) * (word.get_misc("Subject") == "Outer")
            flags |= NO_SPACE_AFTER * has_no_space_after(word)
        return flags | ANNOTATED * (word.lemma != BLANK or word.feats != BLANK)

    def _find_enhanced_problems(self, row: Row) -> Iterable[str]:
        arcs = [arc.split(":")[:2] for arc in row.deps.split("|")]
        if any((arc[0] == "0") != (arc[-1] == ROOT_RELATION) for arc in arcs):
            yield "a relation in DEPS must be root if and only if its head is 0"
        if strip_subtype(row.deprel) == "goeswith" and row.deps != f"{row.head}:{row.deprel}":
            yield "the DEPS of a goeswith must be its basic arc only"
        is_orphan = any(arc[-1] == "orphan" for arc in arcs)
        is_first_empty_node = not (row.is_word or self._has_empty_node)
        self._has_enhanced_orphan |= is_orphan
        self._has_empty_node |= not row.is_word
        if (is_orphan or is_first_empty_node) and self._has_empty_node & self._has_enhanced_orphan:
            yield "a file with empty nodes cannot have the relation orphan in DEPS"


def _create_violation(
    sentence: Sentence, row: Row, message: str, is_warning: bool
) -> GuidelineViolation:
    error = sentence.create_error(f"level 3{' warning' * is_warning}: {message}", row)
    error_type = GuidelineWarning if is_warning else GuidelineViolation
    return error_type(error.cause, error.path, error.line)
