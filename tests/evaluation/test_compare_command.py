import json
import subprocess
import sys

import pytest

from support import assert_input_error, make_sentence, run_udgraft
from udgraft.treebank.conllu import write_conllu


def write_parses(path, error_count, sentence_count=40):
    """Write three-word sentences, of which the first `error_count` have one incorrect head."""
    heads = [[0, 1, 1 if index < error_count else 2] for index in range(sentence_count)]
    write_conllu(path, [make_sentence("a b c", tree) for tree in heads])
    return path


@pytest.fixture
def files(tmp_path):
    return [
        write_parses(tmp_path / f"{error_count}.conllu", error_count)
        for error_count in (0, 30, 6, 29)
    ]


@pytest.fixture
def directories(tmp_path):
    for name, code in [("Breton-KEB", "br_keb"), ("Irish-IDT", "ga_idt"), ("Thai-PUD", "th_pud")]:
        for split in ("train", "test"):
            write_parses(tmp_path / f"ud/UD_{name}/{code}-ud-{split}.conllu", 0)
    write_parses(tmp_path / "a/br_keb-ud-test.conllu", 30)
    write_parses(tmp_path / "a/ga_idt-ud-test.conllu", 10)
    write_parses(tmp_path / "b/BR_KEB.conllu.gz", 0)
    write_parses(tmp_path / "b/ga_idt-ud-test.conllu", 10)
    return [tmp_path / name for name in ("ud", "a", "b")]


def test_each_system_is_compared_with_the_baseline(files):
    rows = [line.split() for line in run_udgraft("compare", *files).stdout.splitlines()[5:]]
    assert [(row[0], row[2], row[6], row[-1]) for row in rows] == [
        (metric, *rest)
        for metric in ("UAS", "LAS")
        for rest in [("B1", "+20.00", "better"), ("B2", "+0.83", "unclear")]
    ]


def test_json_scores_equal_eval_scores(files):
    gold, a, b, _ = files
    arguments = ["--metric", "las", "--json", "--samples", 199]
    result = run_udgraft("compare", "-", a, b, *arguments, stdin=gold.read_text())
    [record] = json.loads(result.stdout)["results"]
    for key, system in {"a": a, "b": b}.items():
        assert (
            record[key]
            == json.loads(run_udgraft("eval", gold, system, "--json").stdout)["LAS"]["f1"]
        )
    assert (record["metric"], record["system"], record["p_value"]) == ("LAS", str(b), 0.01)


def test_release_is_compared_by_treebank_and_pooled(directories):
    result = run_udgraft("compare", *directories, "--json", "--metric", "UAS")
    results = json.loads(result.stdout)["results"]
    assert [(row["treebank"], row["sentences"], row["difference"]) for row in results] == [
        ("br_keb", 40, 25),
        ("ga_idt", 40, 0),
        (None, 80, pytest.approx(12.5)),
    ]
    assert results[0]["holm_p_value"] == 2 * results[0]["p_value"]
    assert "skipped: 1" in result.stderr


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("a/th_pud.conllu", "no matching file"),
        ("b/unknown.conllu", "no matching file"),
        ("ud/unparsed.conllu", "no matching file"),
        ("a/br_keb.conllu", "duplicate treebank name"),
    ],
)
def test_unmatched_and_duplicate_files_are_rejected(directories, tmp_path, extra, message):
    write_parses(tmp_path / extra, 0)
    assert_input_error(run_udgraft("compare", *directories), extra, message)


def test_invalid_inputs_are_rejected(files, directories, tmp_path):
    gold, a, *_ = files
    short, empty = (
        write_parses(tmp_path / "short.conllu", 0, 3),
        write_parses(tmp_path / "empty.conllu", 0, 0),
    )
    (tmp_path / "empty").mkdir()
    assert_input_error(run_udgraft("compare", gold, a, short), "short.conllu has ended")
    assert_input_error(run_udgraft("compare", empty, empty, empty), "no sentences")
    assert_input_error(
        run_udgraft("compare", *directories[:2], a), "only files or only directories"
    )
    assert_input_error(
        run_udgraft("compare", *directories[:2], tmp_path / "empty"), "no .conllu files"
    )


def test_insufficient_samples_log_a_warning(files):
    assert "cannot reach" in run_udgraft("compare", *files, files[0], "--samples", 100).stderr


def test_eval_and_help_do_not_import_numpy():
    modules = "udgraft.evaluation.scores, udgraft.cli.evaluation, udgraft.cli.treebank"
    code = f"import sys, {modules}; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
