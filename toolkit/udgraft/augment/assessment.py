"""A label-free assessment of a teacher on a language, and the LAS that it predicts.

It is measured before self-training, which makes a student confident in its teacher's errors.
"""

from collections.abc import Iterable
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import BaseModel

from udgraft.treebank.annotation import get_confidence
from udgraft.treebank.sentence import Sentence

if TYPE_CHECKING:
    from udgraft.parser.predictor import Predictor

SAMPLE_SENTENCES = 60
LAS_MARGIN = 10  # Three quarters of the languages of `benchmarks/accuracy.py` are within it.
# The lowest `confidence` at which an encoder reads a language well, and partly.
MIN_GOOD_CONFIDENCE, MIN_PARTIAL_CONFIDENCE = 0.5, 0.3

Coverage = Literal["well", "partly", "hardly"]


class LasEstimate(NamedTuple):
    value: int
    low: int
    high: int


class Assessment(BaseModel, frozen=True):
    encoder: str
    subwords_per_word: float
    confidence: float  # the teacher's mean, without translation embeddings
    lexicon_confidence: float  # the same, with any translation embeddings
    lexicon_word_count: int

    @property
    def coverage(self) -> Coverage:
        if self.confidence >= MIN_GOOD_CONFIDENCE:
            return "well"
        return "partly" if self.confidence >= MIN_PARTIAL_CONFIDENCE else "hardly"

    def estimate_las(self) -> LasEstimate:
        """Return the expected LAS of the student, in percent, with its error band."""
        # Translation embeddings raise the confidence about twice as much as they raise LAS.
        value = 100 * (self.confidence + self.lexicon_confidence) / 2
        bounds = (value, value - LAS_MARGIN, value + LAS_MARGIN)
        return LasEstimate(*(min(max(round(bound), 0), 100) for bound in bounds))


def assess_teacher(teacher: Predictor, sentences: Iterable[Sentence], language: str) -> Assessment:
    """Measure `teacher` on the first `SAMPLE_SENTENCES` of `sentences`, which are raw text."""
    sample, splitter = [*islice(sentences, SAMPLE_SENTENCES)], teacher.model.encoder.splitter
    forms = [form for sentence in sample for form in sentence.forms]

    def measure_confidence(lexicon_language: str) -> float:
        parsed = teacher.parse(sample, confidence=True, language=lexicon_language)
        return fmean(get_confidence(word) for sentence in parsed for word in sentence.words)

    confidence, lexicon = measure_confidence(""), splitter.lexicons.get(language, {})
    return Assessment(
        encoder=teacher.model.settings.encoder,
        subwords_per_word=len(splitter.split_words(forms, language="").ids) / len(forms),
        confidence=confidence,
        lexicon_confidence=measure_confidence(language) if lexicon else confidence,
        lexicon_word_count=len({*lexicon.values()}),
    )
