"""A user's own source of evidence: a Python class that an experiment's arm names."""

import sys
from collections.abc import Callable, Sequence
from inspect import signature
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from udgraft.errors import InputError
from udgraft.io.files import compute_fingerprint, read_text
from udgraft.treebank.sentence import Sentence

# A forbidden arc gets this score, so that every sentence still has a tree.
MIN_SCORE = -1e3

ArcScorer = Callable[[Sentence], NDArray[np.float64]]


class EvidenceSource(Protocol):
    def __init__(self, sentences: Sequence[Sentence], language: str, **options: Any):
        """Fit the source to the teacher's parses of the raw text of `language`."""

    def score_arcs(self, sentence: Sentence) -> ArrayLike:
        """Return (words, 1 + words) log-scores, [dependent, head], with the root in column 0."""


class EvidenceReference(BaseModel, frozen=True):
    """An `EvidenceSource` in a Python file. Only the methods below run that file."""

    path: Path
    class_name: str
    weight: float
    options: dict[str, Any]

    def load_class(self) -> type[EvidenceSource]:
        """Run the file, and return the class. Raise `InputError` if it has another interface."""
        source_code = read_text(self.path)
        module = ModuleType(f"udgraft_evidence_{compute_fingerprint(source_code)}")
        module.__file__ = str(self.path)
        sys.modules[module.__name__] = module  # `dataclasses` and `pickle` look it up.
        try:
            # An import could use stale bytecode, and would write `__pycache__` beside the file.
            code = compile(source_code, self.path, "exec")
        except SyntaxError as error:
            raise InputError(f"invalid Python: {error.msg}", self.path, error.lineno) from error
        exec(code, vars(module))
        source_class: Any = getattr(module, self.class_name, None)
        if not callable(getattr(source_class, "score_arcs", None)):
            message = f"defines no class {self.class_name} with a method score_arcs"
            raise InputError(message, self.path)
        try:
            signature(source_class).bind([], "", **self.options)
        except TypeError as error:
            message = f"cannot call {self.class_name}(sentences, language, **options): {error}"
            raise InputError(message, self.path) from error
        return source_class

    def create_scorer(self, sentences: Sequence[Sentence], language: str) -> ArcScorer:
        """Return a function that gives a sentence's validated and weighted scores."""
        source = self.load_class()(sentences, language, **self.options)

        def score_arcs(sentence: Sentence) -> NDArray[np.float64]:
            scores = np.asarray(source.score_arcs(sentence.copy()), np.float64)
            name, shape = f"{self.class_name}.score_arcs", (len(sentence), 1 + len(sentence))
            if scores.shape != shape:
                message = f"{name} returned the shape {scores.shape}; expected {shape}"
                raise InputError(f"{message}, which is (words, 1 + words)", self.path)
            if not (scores < np.inf).all():
                text = sentence.get_comment("text")
                raise InputError(f"{name} returned NaN or +inf for {text!r}", self.path)
            return self.weight * scores.clip(min=MIN_SCORE)

        return score_arcs
