"""Seeded train, dev and test splits and cross-validation folds of a treebank."""

import math
import random
import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path

from udgraft.errors import InputError
from udgraft.io.files import strip_compression_suffix
from udgraft.io.logging import format_count, logger
from udgraft.treebank.conllu import format_sentence, read_conllu
from udgraft.treebank.files import compute_sentence_id

SPLIT_NAMES = {2: ("train", "test"), 3: ("train", "dev", "test")}

_NEW_DOCUMENT = re.compile(r"#\s*newdoc(\s|$)")


class Splitter:
    """Shuffles the gold sentences or documents in `paths` once, and partitions them.

    Each method returns CoNLL-U texts in input order by relative file name. Sizes count gold
    sentences. A synthetic sentence goes only to train, and a morph only with its original.
    """

    def __init__(self, paths: Sequence[Path], *, seed: int = 0, by_document: bool = False):
        self._single_path = paths[0] if len(paths) == 1 else None
        self._unit_name = "document" if by_document else "sentence"
        self._texts: list[str] = []
        self._ids: list[str] = []
        self._morph_sources: dict[int, str | None] = {}  # `morph_of`, by synthetic sentence index.
        self._units: list[list[int]] = []  # The gold sentence indices of each sentence or document.
        for file_index, path in enumerate(paths):
            if path.resolve() in [earlier.resolve() for earlier in paths[:file_index]]:
                raise InputError("is named twice, so its sentences would be in two splits", path)
            self._read_file(path, by_document)
        random.Random(seed).shuffle(self._units)
        if self._morph_sources and self._units:
            synthetic_count = format_count(len(self._morph_sources), "synthetic sentence")
            logger.info("Excluded from dev and test: %s.", synthetic_count)

    def split_by_ratios(self, ratios: Sequence[float], name: str) -> dict[Path, list[str]]:
        """Return train and test splits for two `ratios`, or train, dev and test for three."""
        if len(ratios) not in SPLIT_NAMES:
            raise InputError(f"expected two sizes (train, test) or three, not {len(ratios)}")
        if not all(ratio > 0 for ratio in ratios) or not math.isfinite(sum(ratios)):
            raise InputError(f"every size must be a finite number above 0, not {list(ratios)}")
        _, *held_out = self._partition_units(ratios)
        indices = [self._select_training_indices(set[int]().union(*held_out)), *held_out]
        return {
            Path(f"{name}-{split}.conllu"): self._get_texts(split_indices)
            for split, split_indices in zip(SPLIT_NAMES[len(ratios)], indices, strict=True)
        }

    def split_by_counts(self, counts: Sequence[int | None], name: str) -> dict[Path, list[str]]:
        """Return splits with `counts` sentences. One count may be None, for the remainder."""
        self._check_unit_count(1)
        total = sum(map(len, self._units))
        requested = sum(count for count in counts if count is not None)
        if counts.count(None) > 1:
            raise InputError("only one count in --counts can be 'rest'")
        if None in counts and requested >= total:
            raise InputError(
                f"--counts take {requested:,} of {total:,} sentences and leave no rest"
            )
        if None not in counts and requested != total:
            message = f"--counts add up to {requested:,}, but there are {total:,} gold sentences"
            raise InputError(f"{message}; write 'rest' for one of them")
        return self.split_by_ratios([total - requested if n is None else n for n in counts], name)

    def split_into_folds(self, fold_count: int, name: str) -> dict[Path, list[str]]:
        """Return a train and a test split for each fold. Each gold sentence is tested once."""
        if fold_count < 2:
            raise InputError(f"cross-validation needs at least 2 folds, not {fold_count}")
        self._check_unit_count(fold_count)
        return {
            Path(f"fold-{fold}", f"{name}-{split}.conllu"): self._get_texts(indices)
            for fold, test in enumerate(self._partition_units([1] * fold_count), 1)
            for split, indices in [("train", self._select_training_indices(test)), ("test", test)]
        }

    def _read_file(self, path: Path, by_document: bool) -> None:
        first_index, starts_unit = len(self._texts), True
        for index, sentence in enumerate(read_conllu(path), first_index):
            self._texts.append(format_sentence(sentence))
            self._ids.append(compute_sentence_id(sentence))
            starts_unit |= not by_document or any(map(_NEW_DOCUMENT.match, sentence.comments))
            if sentence.is_synthetic:
                self._morph_sources[index] = sentence.get_comment("morph_of")
            elif starts_unit:
                self._units.append([index])
                starts_unit = False
            else:
                self._units[-1].append(index)
        if len(self._texts) == first_index:
            raise InputError("no sentences to split", path)

    def _partition_units(self, ratios: Sequence[float]) -> list[set[int]]:
        """Return non-empty sets of sentence indices whose sizes best approximate `ratios`."""
        self._check_unit_count(len(ratios))
        offsets = list(accumulate(map(len, self._units), initial=0))
        boundaries = [0]
        for split_count, cumulative_ratio in enumerate(accumulate(ratios[:-1]), 1):
            target = cumulative_ratio / sum(ratios) * offsets[-1]
            upper = bisect_left(offsets, target, lo=1)
            nearest = upper - (target - offsets[upper - 1] < offsets[upper] - target)
            max_boundary = len(self._units) - len(ratios) + split_count
            boundaries.append(min(max(nearest, boundaries[-1] + 1), max_boundary))
        return [
            {index for unit in self._units[start:end] for index in unit}
            for start, end in pairwise([*boundaries, len(self._units)])
        ]

    def _select_training_indices(self, held_out: set[int]) -> set[int]:
        """Return the indices of all sentences except `held_out` and their morphs."""
        held_out_ids = {self._ids[index] for index in held_out}
        morphs = {i for i, source_id in self._morph_sources.items() if source_id in held_out_ids}
        return set(range(len(self._texts))) - held_out - morphs

    def _check_unit_count(self, split_count: int) -> None:
        if self._morph_sources and not self._units:
            message = "every sentence has a '# synthetic' comment, so none can be dev or test data"
            hint = "remove the comment from corrected sentences"
            raise InputError(f"{message}; {hint}", self._single_path)
        if len(self._units) < split_count:
            units = format_count(len(self._units), f"gold {self._unit_name}")
            hint = " (a document starts at '# newdoc')" if self._unit_name == "document" else ""
            raise InputError(f"{units} cannot fill {split_count} splits{hint}", self._single_path)

    def _get_texts(self, indices: set[int]) -> list[str]:
        return [self._texts[index] for index in sorted(indices)]


def get_treebank_name(path: Path) -> str:
    """Return the prefix of split file names: `br_keb-ud` for `br_keb-ud-test.conllu.gz`."""
    stem = Path(strip_compression_suffix(path)).stem
    return re.sub(r"-(train|dev|test)?$", "", stem) or "treebank"
