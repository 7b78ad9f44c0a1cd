"""The results of a finished experiment, which are the input of its report."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from udgraft.runs.recipe import Recipe
from udgraft.treebank.catalogue import ResourceLevel
from udgraft.treebank.languages import Language

Group = Literal["Zero", "Few", "Other"]  # Zero and Few are the target languages.


@dataclass(frozen=True)
class System:
    """One condition of an arm, repeated over seeds and folds. Its fields are keys of plan.json."""

    arm: str
    method: str | None = None  # the augmentation method, if the arm has synthetic trees
    amount: int | None = None  # the requested number of synthetic trees for each language
    alone: str | None = None  # the code of the only augmented language; None if all are augmented


@dataclass(frozen=True)
class TestSet:
    name: str  # such as "Breton-KEB"
    language: Language
    group: Group
    training_sentence_count: int  # of the treebank, whether or not the experiment used them
    gold: Path | None = None  # None for the group Other
    fold_sizes: tuple[int, ...] = ()  # In cross-validation, `gold` concatenates the folds.


class CurvePoint(NamedTuple):
    updates: int
    uas: float
    las: float


@dataclass(frozen=True)
class RunResult:
    """The results of one system with one seed, keyed by test set name."""

    system: System
    seed: int
    updates: int
    counts: dict[str, NDArray[np.integer]]  # as from `sentence_counts`
    curves: dict[str, list[CurvePoint]] = field(default_factory=dict)  # target languages only
    parses: dict[str, list[Path]] = field(default_factory=dict)  # likewise; one file for each fold


class SubwordCoverage(NamedTuple):
    names: list[str]
    fractions: list[list[float]]  # [i][j]: the fraction of the subword types of i that occur in j


class SyntheticTreebank(NamedTuple):
    language_code: str
    arm: str
    tree_count: int
    path: Path


class StageRecord(NamedTuple):
    name: str
    seconds: float
    rank_count: int


@dataclass(frozen=True)
class Results:
    recipe: Recipe
    is_on_sample: bool
    languages: dict[Language, ResourceLevel]  # the target languages, with or without a test set
    source_languages: list[Language]
    reference: System  # the baseline of all significance tests
    test_sets: list[TestSet]
    runs: list[RunResult]  # the teacher first, then in the order of the recipe's arms
    synthetic: list[SyntheticTreebank]  # of the first seed
    coverage: SubwordCoverage
    stages: list[StageRecord]
    checksums: dict[str, str]  # of every input, by its path in the data directory
    versions: dict[str, str]
    factors: dict[str, dict[str, str]] = field(default_factory=dict)  # each arm's levels
    uses_gold_annotation: bool = False  # whether any arm reads gold tags or trees as input
