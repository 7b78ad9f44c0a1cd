"""Tests that published scores appear only for the paper's test sets and input conditions."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest

from report.simulation import (
    BRETON,
    TAGALOG,
    TAMIL,
    YORUBA,
    make_other_test_sets,
    make_sweep_gains,
    simulate_results,
)
from support import make_sentence
from udgraft.report.experiment import published, sections, tables
from udgraft.report.experiment.published import Fingerprint, load_published_scores
from udgraft.report.experiment.scores import ScoreIndex
from udgraft.runs.loader import load_recipe
from udgraft.treebank.conllu import write_conllu

PAPERS = tomllib.loads(published.PUBLISHED_PATH.read_text("utf-8"))
ZERO = [BRETON, *TAGALOG, YORUBA]


@pytest.fixture
def simulate_run(monkeypatch):
    """Return a function that simulates a run whose gold files are those of a paper's release."""
    monkeypatch.setattr(published, "compute_fingerprint", lambda gold: gold)

    def simulate_release(release, test_sets, **experiment):
        known = PAPERS["mao-2.13"]["test_sets"] | PAPERS[release]["test_sets"]
        golds = {name: Fingerprint(**{"checksum": name} | values) for name, values in known.items()}
        test_sets = [replace(t, gold=t.gold or golds[t.name]) for t in test_sets]
        return simulate_results(test_sets=test_sets + make_other_test_sets(1), **experiment)

    return simulate_release


def get_published_uas(results):
    scores, papers = ScoreIndex(results), load_published_scores(results).get_tables("scores")
    table = tables.build_score_table(scores, "UAS", scores.systems[:1], papers)
    return {row.cells[0].text: row.cells[-1].text for row in table.rows if papers}


def test_aggregate_is_shown_only_for_the_same_treebanks(simulate_run):
    uas = get_published_uas(simulate_run("mao-2.13", [*ZERO, TAMIL], paper="mao-2.13"))
    assert (uas["Zero"], uas["Tamil-TTB"], uas["Few"], uas["Other"]) == ("59.0", "78.1", "", "")
    uas = get_published_uas(simulate_run("mao-2.3", [*ZERO, TAMIL], paper="mao-2.3"))
    assert (uas["Zero"], uas["Breton-KEB"], uas["Tagalog-Ugnayan"]) == ("", "73.4", "")
    assert uas["Tamil-TTB"] == "80.0"


def test_mao_amounts_shows_tables_5_to_7(simulate_run):
    paper = load_recipe("mao-amounts").experiment.paper
    results = simulate_run("mao-2.13", ZERO, gains=make_sweep_gains(), paper=paper)
    papers = load_published_scores(results).get_tables("amounts")
    uas, _, rest = tables.build_amount_tables(ScoreIndex(results), papers)
    assert not uas.is_collapsed
    rows = {row.cells[0].text: " ".join(cell.text for cell in row.cells[-8:]) for row in uas.rows}
    assert rows["Breton-KEB"] == "66.8 70.0 70.7 71.7 68.3 69.6 70.5 72.1"
    zero = next(row for row in rest.rows if row.cells[0].text == "Zero")
    assert [cell.text for cell in zero.cells[-8:-4]] == ["58.3", "59.3", "60.1", "61.0"]


def test_other_release_gets_no_published_score(simulate_run):
    results = simulate_run("mao-2.13", [BRETON, TAMIL], paper="mao-2.3")
    assert not get_published_uas(results)
    assert list(sections._iterate_published_blocks(load_published_scores(results))) == [
        "No published score for Breton-KEB: it has 884 sentences, and the paper's has 888.",
        "No published score for Tamil-TTB: it could not be verified as the paper's release.",
    ]


def test_mixed_releases_are_checked_for_each_test_set(simulate_run):
    newer_tamil = replace(TAMIL, gold=Fingerprint(**PAPERS["mao-2.13"]["test_sets"][TAMIL.name]))
    results = simulate_run("mao-2.3", [BRETON, newer_tamil], paper="mao-2.3")
    uas = get_published_uas(results)
    assert (uas["Breton-KEB"], uas["Tamil-TTB"]) == ("73.4", "")
    _, _, table, _ = sections._iterate_published_blocks(load_published_scores(results))
    assert not {"Tamil-TTB", "Few"} & {row.cells[0].text for row in table.rows}


def test_other_conditions_get_no_published_score(simulate_run):
    results = simulate_run("mao-2.3", [BRETON], paper="mao-2.3")
    assert load_published_scores(results).tables
    for variant in (
        replace(results, is_on_sample=True),
        replace(results, uses_gold_annotation=True),
        simulate_run("mao-2.3", [BRETON], paper="mao-2.3", input="text"),
        simulate_run("mao-2.3", [replace(BRETON, fold_sizes=(444, 444))], paper="mao-2.3"),
        simulate_run("mao-2.3", [replace(BRETON, gold=Fingerprint(888, "0"))], paper="mao-2.3"),
        simulate_run("aquino", TAGALOG, paper="aquino", input="words"),
    ):
        assert not load_published_scores(variant).tables


def test_fingerprint_depends_on_annotation_but_not_on_sentence_order(tmp_path):
    def fingerprint_trees(*trees):
        write_conllu(tmp_path / "test.conllu", [make_sentence(*tree) for tree in trees])
        return published.compute_fingerprint(tmp_path / "test.conllu")

    first, second = ("a b", [0, 1]), ("c", [0])
    assert fingerprint_trees(first, second) == fingerprint_trees(second, first)
    assert fingerprint_trees(first, second) != fingerprint_trees(("a b", [2, 0]), second)


@pytest.mark.parametrize(
    ("paper", "release"), [("mao-2.3", "ud-2.3"), ("mao-2.13", "ud"), ("aquino", "ud")]
)
def test_stored_fingerprints_match_ud_releases(real_data, paper, release):
    for name, expected in PAPERS[paper]["test_sets"].items():
        if "checksum" in expected:
            (path,) = (real_data / release / f"UD_{name}").glob("*-ud-test.conllu")
            assert published.compute_fingerprint(path) == Fingerprint(**expected), name


@pytest.mark.parametrize("paper", PAPERS)
def test_published_rows_are_complete_and_consistent(paper):
    for fields in PAPERS[paper]["tables"]:
        table = published.PublishedTable(**fields, pools={}, matching=set()).build_table(set())
        assert {len(row.cells) for row in table.rows} == {len(table.columns)}
        scores = {
            (name.text, measure.text): np.array([cell.number for cell in cells], float)
            for name, measure, *cells in (row.cells for row in table.rows)
        }
        for (name, measure), row in scores.items():
            assert name in {*PAPERS[paper]["test_sets"], "Few", "Zero", "Other"}
            if measure == "LAS":
                assert not (row >= scores[name, "UAS"]).any()
            if measure == "UAS gap":
                gaps = scores[name, "last UAS"] - scores[name, "best UAS"]
                np.testing.assert_allclose(row, gaps, atol=1e-9)
