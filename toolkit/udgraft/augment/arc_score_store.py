"""On-disk storage of the teacher's arc scores for a corpus, which guide EM."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from udgraft.io.files import write_atomically


def save_arc_scores(path: Path, arc_scores: Iterable[NDArray[np.float16]]) -> None:
    """Write the (words, 1 + words) log-probability matrices to `path`, as one flat array."""
    with write_atomically(path) as temporary_path:
        np.save(temporary_path, np.concatenate([matrix.ravel() for matrix in arc_scores]))


class ArcScoreStore:
    """A memory-mapped sequence of the (words, 1 + words) probabilities of `selected_indices`."""

    def __init__(self, path: Path, sentence_lengths: list[int], selected_indices: list[int]):
        self._scores = np.load(path, mmap_mode="r")
        self._lengths, self._selected_indices = sentence_lengths, selected_indices
        self._offsets = np.cumsum([0, *(length * (1 + length) for length in sentence_lengths)])

    def __len__(self) -> int:
        return len(self._selected_indices)

    def __getitem__(self, index: int) -> NDArray[np.float32]:
        return np.exp(self.get_log_probabilities(index))

    def get_log_probabilities(self, index: int) -> NDArray[np.float32]:
        sentence_index = self._selected_indices[index]
        scores = self._scores[self._offsets[sentence_index] : self._offsets[sentence_index + 1]]
        return scores.astype(np.float32).reshape(self._lengths[sentence_index], -1)
