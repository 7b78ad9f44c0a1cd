"""Published scores from `published.toml`, and the check that a run is comparable with them."""

import hashlib
import tomllib
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from udgraft.experiment.results import Results, TestSet
from udgraft.io.files import read_text
from udgraft.report.experiment.scores import TestSetGroup
from udgraft.report.tables import MINUS, Cell, Column, Row, Table
from udgraft.treebank.conllu import read_conllu

PUBLISHED_PATH = Path(__file__).with_name("published.toml")

_INPUT_NAMES = {"words": "gold words", "text": "raw text"}


class Fingerprint(NamedTuple):
    sentences: int
    checksum: str | None = None


@dataclass(frozen=True)
class PublishedTable:
    name: str
    section: str  # the report section whose tables get these columns
    authors: str
    source: str
    note: str
    systems: list[str]
    scores: dict[str, dict[str, str]]  # by measure, then by treebank or aggregate
    pools: dict[str, list[str]]  # the treebanks of each aggregate
    matching: set[str]  # the run's test sets that are identical to the paper's

    @property
    def columns(self) -> list[Column]:
        return [Column(system, self.authors) for system in self.systems]

    def get_cells(self, group: TestSetGroup, measure: str) -> list[Cell] | None:
        """Return the published `measure` for `group`, if it pools exactly the paper's test sets."""
        test_sets = set(self.pools.get(group.name, [group.name]))
        line = self.scores.get(measure, {}).get(group.name)
        is_same = test_sets == set(group.test_sets) and test_sets <= self.matching
        return _parse_cells(line) if line and is_same else None

    def build_table(self, excluded: set[str]) -> Table:
        """Return all published rows, except those that cover one of the `excluded` test sets."""
        rows = []
        for measure, lines in self.scores.items():
            names = [name for name in lines if excluded.isdisjoint(self.pools.get(name, [name]))]
            rows += [
                Row([Cell(name), Cell(measure), *_parse_cells(lines[name])], has_top_rule=not index)
                for index, name in enumerate(names)
            ]
        columns = list(map(Column, ["Test set", "Measure", *self.systems]))
        return Table(f"published-{self.name}", self.source, self.note, columns, rows, 2, True)


@dataclass(frozen=True)
class PublishedScores:
    tables: list[PublishedTable] = field(default_factory=list)  # with a matching test set
    mismatches: dict[str, str] = field(default_factory=dict)  # the difference, by test set

    def get_tables(self, section: str) -> list[PublishedTable]:
        return [table for table in self.tables if table.section == section]


def load_published_scores(results: Results) -> PublishedScores:
    """Return the scores of `experiment.paper` for the test sets that `results` has in common."""
    if (paper_name := results.recipe.experiment.paper) == "none" or results.is_on_sample:
        return PublishedScores()
    papers = tomllib.loads(read_text(PUBLISHED_PATH))
    paper = papers[paper_name]
    differences = _compare_test_sets(results, paper, papers)
    matching = {name for name, difference in differences.items() if not difference}
    tables = [
        PublishedTable(**table, pools=paper["pools"], matching=matching)
        for table in paper["tables"]
        if any(matching & lines.keys() for lines in table["scores"].values())
    ]
    return PublishedScores(tables, {name: text for name, text in differences.items() if text})


def compute_fingerprint(path: Path) -> Fingerprint:
    """Return the sentence count and an order-independent checksum of a file's scored columns."""
    sentences = sorted(
        "\n".join(
            f"{w.form}\t{w.lemma}\t{w.upos}\t{w.feats}\t{w.head}\t{w.deprel}" for w in s.words
        )
        for s in read_conllu(path)
    )
    text = unicodedata.normalize("NFC", "\n\n".join(sentences))
    return Fingerprint(len(sentences), hashlib.sha256(text.encode()).hexdigest()[:16])


def _compare_test_sets(
    results: Results, paper: dict[str, Any], papers: dict[str, Any]
) -> dict[str, str | None]:
    """Return how each test set in `results` differs from that of `paper`, or None if equal."""
    expected = {name: Fingerprint(**values) for name, values in paper["test_sets"].items()}
    gold_paths = {t: t.gold for t in results.test_sets if t.gold and t.name in expected}
    actual = {test_set.name: compute_fingerprint(path) for test_set, path in gold_paths.items()}
    # A test set without a published checksum is accepted only if the others confirm the release,
    # and if it is not a known test set of another release.
    checks = [actual[name] == expected[name] for name in actual if expected[name].checksum]
    is_same_release = any(checks) and all(checks)
    known_checksums = {t.get("checksum") for p in papers.values() for t in p["test_sets"].values()}

    def describe_difference(test_set: TestSet) -> str | None:
        (size, checksum), reference = actual[test_set.name], expected[test_set.name]
        if size != reference.sentences:
            return f"it has {size:,} sentences, and the paper's has {reference.sentences:,}"
        if reference.checksum and checksum != reference.checksum:
            return "its words or annotation differ from the paper's"
        if not reference.checksum and (checksum in known_checksums or not is_same_release):
            return "it could not be verified as the paper's release"
        if (run_input := results.recipe.experiment.input) != paper["input"]:
            names = _INPUT_NAMES[run_input], _INPUT_NAMES[paper["input"]]
            return "the input is {}, and the paper's is {}".format(*names)
        if results.uses_gold_annotation:
            return "an arm reads gold annotation as input, and the paper's systems do not"
        if test_set.fold_sizes and not paper["cross_validated"]:
            return "it is cross-validated here, but not in the paper"
        return None

    return {test_set.name: describe_difference(test_set) for test_set in gold_paths}


def _parse_cells(line: str) -> list[Cell]:
    cells = []
    for value in line.split():
        digits = value.rstrip("†‡")
        text, mark = digits.replace("-", MINUS), value[len(digits) :]
        cells.append(Cell() if value == "-" else Cell(text, float(digits), mark=mark))
    return cells
