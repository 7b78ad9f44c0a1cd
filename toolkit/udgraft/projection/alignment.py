"""Word alignment matrices, and their serialization in Pharaoh format."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# (target words, source words): the score of each link, and 0 where there is none.
AlignmentMatrix = NDArray[np.float32]

POSSIBLE_LINK_SCORE = 0.5

_LINK = re.compile(r"([0-9]{1,9})([-?p])([0-9]{1,9})(?::(0(?:\.[0-9]+)?|1(?:\.0+)?))?")


class SentencePair(NamedTuple):
    """The word forms of a target sentence and of its translation."""

    target: list[str]
    source: list[str]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.target), len(self.source)


def compute_coverage(alignment: AlignmentMatrix) -> float:
    """Return the expected fraction of the words, on both sides, that `alignment` links."""
    return float(alignment.max(axis=1).sum() + alignment.max(axis=0).sum()) / sum(alignment.shape)


def format_alignment(alignment: AlignmentMatrix, scores: bool = False) -> str:
    """Return zero-based `source-target` index pairs, each with `:score` if `scores` is true."""
    return " ".join(
        f"{source}-{target}:{alignment[target, source]:.2f}" if scores else f"{source}-{target}"
        for source, target in np.argwhere(alignment.T)
    )


def parse_alignment(line: str, shape: tuple[int, int]) -> AlignmentMatrix:
    """Return the matrix for a `line` of `0-1`, `0-1:0.85`, `0?1` or `0p1`; raise `ValueError`."""
    alignment = np.zeros(shape, np.float32)
    for link in line.split():
        if not (match := _LINK.fullmatch(link)):
            raise ValueError(f"{link!r} is not a link such as 0-1 or 0-1:0.85")
        source, target = int(match[1]), int(match[3])
        if target >= shape[0] or source >= shape[1]:
            raise ValueError(
                f"link {link} is out of range for {shape[1]} source and {shape[0]} target words; "
                "links are zero-based source-target indices into the aligner's tokens"
            )
        default_score = 1 if match[2] == "-" else POSSIBLE_LINK_SCORE
        alignment[target, source] = float(match[4] or default_score)
    return alignment
