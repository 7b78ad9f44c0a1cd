import json
import subprocess
import sys

import pytest

from support import INPUTS, run_udgraft
from udgraft.evaluation.scores import METRICS
from udgraft.treebank.conllu import read_conllu, write_conllu

GOLD = INPUTS / "multiword_tokens.conllu"
SUD_FILES = [INPUTS / "safety" / f"sud_relations{suffix}.conllu" for suffix in ("", ".system")]


def get_error_message(*arguments):
    result = run_udgraft("eval", *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr


def test_json_has_unrounded_percentages_under_official_names():
    system = GOLD.read_text().replace("2\tobl", "2\tobj")
    scores = json.loads(run_udgraft("eval", GOLD, "-", "--json", stdin=system).stdout)
    assert list(scores) == list(METRICS)
    assert scores["Words"] == {"precision": 100, "recall": 100, "f1": 100}
    assert scores["LAS"] == pytest.approx(
        dict.fromkeys(["precision", "recall", "f1", "aligned_accuracy"], 100 * 17 / 18)
    )


def test_table_matches_official_scorer_output(real_data):
    directory = real_data / "format-cases/eval"
    official = (directory / "eval.txt").read_text().replace("|", " ").splitlines()[2:15]
    result = run_udgraft(
        "eval", directory / "cs_pud-gold.conllu", next(directory.glob("*udpipe*.conllu"))
    )
    assert list(map(str.split, result.stdout.splitlines()[1:])) == list(map(str.split, official))


@pytest.mark.parametrize(
    ("name", "fragments"),
    [
        ("unannotated.conllu", ["line 3", "HEAD is missing"]),
        ("partial_annotation.conllu", ["line 5", "HEAD is missing"]),
        ("several_roots.conllu", ["sentence bad", "lines 10, 11", "have HEAD 0"]),
        ("cycle_no_root.conllu", ["sentence bad", "no root", "words 2 and 3 (lines 10, 11)"]),
        ("wrong_column_count.conllu", ["line 10", "9 tab-separated columns"]),
        ("not_utf8.conllu", ["line 8", "0xE2"]),
        ("empty.txt", ["no sentences"]),
        ("absent.conllu", ["No such file"]),
    ],
)
def test_invalid_files_are_rejected(name, fragments):
    message = get_error_message(INPUTS / name, INPUTS / name)
    assert [fragment for fragment in [name, *fragments] if fragment not in message] == []


def test_text_mismatch_error_names_both_lines():
    message = get_error_message(GOLD, INPUTS / "multiword_tokens_lost.conllu")
    assert "multiword_tokens_lost.conllu, line 5: sentence fr: the text differs: 'à'" in message
    assert "multiword_tokens.conllu, line 5: 'au'" in message


def test_truncated_file_is_rejected_on_either_side(tmp_path):
    short = tmp_path / "short.conllu"
    write_conllu(short, list(read_conllu(GOLD))[:1])
    for message in (get_error_message(GOLD, short), get_error_message(short, GOLD)):
        assert f"{GOLD}, line 17" in message
        assert f"{short} has ended" in message


def test_stdin_cannot_be_both_files():
    assert "only one" in run_udgraft("eval", "-", "-").stderr


def test_eval_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "udgraft", "eval", GOLD, GOLD]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not {"torch", "numba", "numpy", "rich"} & set(imports.split())


def test_eval_reports_full_las_for_non_ud_relations():
    result = run_udgraft("eval", *SUD_FILES)
    assert "not UD relations: 'comp', 'subj'" in result.stderr
    assert "LAS           100.00    100.00    100.00    100.00" in result.stdout.splitlines()
    assert result.stdout.splitlines()[-1].split() == ["FullLAS", *["60.00"] * 4]
    scores = json.loads(run_udgraft("eval", *SUD_FILES, "--json").stdout)
    assert (scores["LAS"]["f1"], scores["FullLAS"]["f1"]) == (100, 60)
    assert scores["non_ud_relations"] == ["comp", "subj"]
    assert run_udgraft("eval", GOLD, GOLD).stderr == ""


def test_compare_and_errors_report_full_las_for_non_ud_relations():
    result = run_udgraft("compare", SUD_FILES[0], *SUD_FILES, "--json")
    scores = {row["metric"]: row["b"] for row in json.loads(result.stdout)["results"]}
    assert scores == {"UAS": 100, "LAS": 100, "FullLAS": 60}
    assert "not UD relations" in result.stderr
    result = run_udgraft("errors", *SUD_FILES, "--json")
    assert json.loads(result.stdout)["systems"][0]["LAS with subtypes"]["f1"] == 60
    assert "not UD relations" in result.stderr
