"""Predicted trees, confidences and synthetic-data marks in sentences, and their statistics."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from udgraft.treebank.sentence import BLANK, ROOT_RELATION, Row, Sentence, strip_subtype

UNSPECIFIED_RELATION = "dep"
UNKNOWN_TAG = "X"
TREE_COLUMNS = ("head", "deprel")

# Keys in MISC.
CONFIDENCE = "Confidence"
DOUBTFUL = "Doubtful"
TEACHER_HEAD = "TeacherHead"
TEACHER_UPOS = "TeacherUpos"

DOUBTFUL_THRESHOLD = 0.5
WORDS_PER_DOUBTFUL = 5  # At most one word in this many is marked, so that the mark is selective.

_PROBABILITY = re.compile(r"0(\.[0-9]+)?|1(\.0+)?")
_FORMATTED_CONFIDENCE = re.compile(r"[01]\.[0-9]{3}")


def set_tree(sentence: Sentence, heads: Iterable[int], relations: Iterable[str]) -> None:
    """Set HEAD and DEPREL, with the relation `root` exactly where the head is 0.

    An existing enhanced graph describes the previous tree, so it is replaced by the new basic
    arcs. Empty nodes are attached to the root word, which keeps the graph connected.
    """
    root_id, has_enhanced_graph = "0", False
    for word, head, relation in zip(sentence.words, heads, relations, strict=True):
        if head == 0:
            relation, root_id = ROOT_RELATION, word.id
        elif ROOT_RELATION in relation and strip_subtype(relation) == ROOT_RELATION:
            relation = UNSPECIFIED_RELATION
        word.head, word.deprel = head, relation
        if word.deps != BLANK:
            has_enhanced_graph = True
    for row in sentence.rows if has_enhanced_graph else ():
        if row.id.isdigit():
            row.deps = f"{row.head}:{row.deprel}"
        elif not row.span:
            row.deps = f"{root_id}:{UNSPECIFIED_RELATION}"


def clear_xpos(sentence: Sentence) -> None:
    """Set XPOS to `_`, so that a copied gold value is not scored as a prediction."""
    for row in sentence.rows:
        row.xpos = BLANK


def keep_columns(columns: Sequence[str], gold: Sentence) -> Sentence:
    """Return a copy of `gold` in which only ID, FORM and `columns` have values."""
    rows = [
        Row(row.id, row.form, **{column: getattr(row, column) for column in columns})
        for row in gold.rows
    ]
    return replace(gold, rows=rows)


def get_confidence(word: Row) -> float:
    """Return the `Confidence` in MISC, or 1 if it is missing or not a probability."""
    value = word.get_misc(CONFIDENCE) or ""
    return float(value) if _PROBABILITY.fullmatch(value) else 1.0


def set_confidence(sentence: Sentence, probabilities: Iterable[float]) -> None:
    for word, probability in zip(sentence.words, probabilities, strict=True):
        word.set_misc(CONFIDENCE, f"{probability:.3f}")


def mark_synthetic(sentence: Sentence, method: str, probabilities: Iterable[float]) -> None:
    """Add `# synthetic = method`, each word's `Confidence`, and `Doubtful` on the lowest ones."""
    values, words = [*probabilities], sentence.words
    for word in words:
        if DOUBTFUL in word.misc or "Teacher" in word.misc:
            _remove_derived_marks(word)
    set_confidence(sentence, values)
    indices = sorted(range(len(words)), key=values.__getitem__)
    for index in indices[: len(words) // WORDS_PER_DOUBTFUL]:
        if round(float(values[index]), 3) < DOUBTFUL_THRESHOLD:  # As it is written.
            words[index].set_misc(DOUBTFUL, "Yes")
    others = [comment for comment in sentence.comments if not comment.startswith("# synthetic =")]
    sentence.comments = [*others, f"# synthetic = {method}"]


def remove_synthetic_marks(sentence: Sentence) -> Sentence:
    """Return a copy without udgraft's MISC entries. A user's entries with the same keys remain."""
    return clear_synthetic_marks(sentence.copy())


def clear_synthetic_marks(sentence: Sentence) -> Sentence:
    """Apply `remove_synthetic_marks` to `sentence` in place, and return it."""
    is_synthetic = sentence.is_synthetic
    for row in sentence.rows:
        if (is_synthetic or CONFIDENCE in row.misc) and row.id.isdigit():
            row.misc = remove_marks_from_misc(row.misc, is_synthetic)
    return sentence


@lru_cache(maxsize=2**14)
def remove_marks_from_misc(misc: str, is_synthetic: bool) -> str:
    """Return a word's `misc` without udgraft's entries. `is_synthetic` describes its sentence."""
    word = Row("1", BLANK, misc=misc)
    confidence = word.get_misc(CONFIDENCE) or ""
    # Either suffices: a user may have removed the comment, or a tool rounded the value.
    if is_synthetic or _FORMATTED_CONFIDENCE.fullmatch(confidence):
        _remove_derived_marks(word)
        if _PROBABILITY.fullmatch(confidence):
            word.set_misc(CONFIDENCE, None)
    return word.misc


def _remove_derived_marks(word: Row) -> None:
    for key in (DOUBTFUL, TEACHER_HEAD, TEACHER_UPOS):
        word.set_misc(key, None)


@dataclass
class ConfidenceStatistics:
    """Counts over synthetic trees, which estimate the manual correction effort."""

    tree_count: int = 0
    word_count: int = 0
    doubtful_count: int = 0
    reattached_count: int = 0  # words whose head differs from the teacher's
    expected_corrections: float = 0  # words with an incorrect head or relation

    def add_sentence(self, sentence: Sentence) -> None:
        self.tree_count += 1
        for word in sentence.words:
            self.word_count += 1
            self.doubtful_count += word.get_misc(DOUBTFUL) is not None
            self.reattached_count += word.get_misc(TEACHER_HEAD) is not None
            self.expected_corrections += 1 - get_confidence(word)

    @property
    def confidence(self) -> float:
        return 1 - self.expected_corrections / self.word_count

    @property
    def agreement(self) -> float:
        return 1 - self.reattached_count / self.word_count
