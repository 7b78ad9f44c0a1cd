import shutil
import subprocess
import sys

import pytest

from em.corpora import make_random_corpus
from support import BIN_DIRECTORY, INPUTS, assert_input_error, run_udgraft
from udgraft.em.corpus import MAX_SENTENCE_LENGTH
from udgraft.em.model import BigramModel
from udgraft.treebank.conllu import write_conllu

MPIEXEC = shutil.which("mpiexec", path=BIN_DIRECTORY)
needs_mpi = pytest.mark.skipif(not MPIEXEC, reason="the `laptop` extra is not installed")


def run_em_on_ranks(ranks, *arguments):
    command = [MPIEXEC, "-n", ranks, sys.executable, "-m", "udgraft", "em", *arguments]
    return subprocess.run(
        list(map(str, command)), input="", capture_output=True, text=True, timeout=300
    )


@pytest.fixture
def parsed_path(tmp_path):
    write_conllu(tmp_path / "parsed.conllu", make_random_corpus(30, 8))
    return tmp_path / "parsed.conllu"


def test_em_prints_the_history_of_the_saved_model(parsed_path, tmp_path):
    result = run_udgraft(
        "em", parsed_path, parsed_path, "--iterations", 2, "-o", tmp_path / "new" / "model"
    )
    model = BigramModel.load(tmp_path / "new" / "model")
    assert [line.split() for line in result.stdout.splitlines()] == [
        ["Iteration", "Training", "Held-out"],
        *([str(n), f"{i.training:.5f}", f"{i.held_out:.5f}"] for n, i in enumerate(model.history)),
    ]
    assert "57 sentences (3 held out)" in result.stderr


@needs_mpi
@pytest.mark.parametrize(
    ("sentences", "start", "world_sizes"),
    [(300, "trees", [1, 2, 3]), (300, "random", [3]), (2, "trees", [3])],
)
def test_model_bytes_are_independent_of_the_rank_count(tmp_path, sentences, start, world_sizes):
    write_conllu(tmp_path / "in.conllu", make_random_corpus(sentences, 20, 400, "mst"))
    arguments = [tmp_path / "in.conllu", "--start", start, "--held-out", 0.2, "-o"]
    single_rank = run_udgraft("em", *arguments, tmp_path / "single-rank")
    for ranks in world_sizes:
        result = run_em_on_ranks(ranks, *arguments, tmp_path / str(ranks))
        assert result.returncode == 0, result.stderr
        assert result.stdout == single_rank.stdout
        assert (tmp_path / str(ranks)).read_bytes() == (tmp_path / "single-rank").read_bytes()


@needs_mpi
@pytest.mark.parametrize(
    ("source", "message"), [(INPUTS / "several_roots.conllu", "several roots"), ("-", "a stream")]
)
def test_input_error_is_reported_once_on_several_ranks(tmp_path, source, message):
    result = run_em_on_ranks(2, source, "-o", tmp_path / "model")
    assert result.returncode
    assert result.stderr.count(message) == 1
    assert "Traceback" not in result.stderr


@needs_mpi
def test_rank_zero_logs_peer_warnings_up_to_the_first_error(parsed_path, tmp_path):
    valid_text, invalid_text = (
        parsed_path.read_text(),
        (INPUTS / "several_roots.conllu").read_text(),
    )
    parsed_path.write_text(
        f"{valid_text}{valid_text}\ufeff{valid_text}{invalid_text}{valid_text}{valid_text}\ufeff{valid_text}{invalid_text}",
        "utf-8",
    )
    single_rank = run_udgraft("em", parsed_path, "-o", tmp_path / "model").stderr.splitlines()
    assert "byte-order mark" in single_rank[0]
    assert "several roots" in single_rank[1]
    multi_rank = run_em_on_ranks(3, parsed_path, "-o", tmp_path / "model").stderr.splitlines()
    assert [line for line in multi_rank if str(parsed_path) in line] == single_rank


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cycle_no_root.conllu", "cycle"),
        ("several_roots.conllu", "several roots"),
        ("unannotated.conllu", "no training sentence has a HEAD"),
        ("empty.txt", "no sentence"),
        ("wrong_column_count.conllu", "columns"),
        ("not_utf8.conllu", "UTF-8"),
        ("missing.conllu", "No such file"),
    ],
)
def test_em_rejects_invalid_input(tmp_path, name, message):
    result = run_udgraft("em", INPUTS / name, "-o", tmp_path / "model")
    assert result.exit_code == 1
    assert message in result.stderr
    assert not result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["partial_annotation", "multiword_tokens", "empty_nodes"])
def test_em_accepts_valid_edge_cases(tmp_path, name):
    assert run_udgraft("em", INPUTS / f"{name}.conllu", "-o", tmp_path / "model").exit_code == 0


@pytest.mark.parametrize(
    "option", ["--iterations=-1", "--smoothing=inf", "--held-out=1", "--held-out=nan", "--seed=-1"]
)
def test_em_rejects_invalid_options(parsed_path, tmp_path, option):
    result = run_udgraft("em", parsed_path, option, "-o", tmp_path / "model")
    assert result.exit_code == 2
    assert option.partition("=")[0] in result.stderr


def test_em_rejects_an_invalid_output_path_before_fitting(parsed_path):
    original_bytes = parsed_path.read_bytes()
    for output in (parsed_path, parsed_path.parent, parsed_path / "model", "-"):
        result = run_udgraft("em", parsed_path, "-o", output)
        assert result.exit_code == 1
        assert result.stderr.startswith("Error:")
    assert parsed_path.read_bytes() == original_bytes


def test_em_replaces_a_user_file_only_with_overwrite(parsed_path, tmp_path):
    output = tmp_path / "notes.txt"
    output.write_text("notes")
    assert_input_error(run_udgraft("em", parsed_path, "-o", output), "notes.txt", "--overwrite")
    assert output.read_text() == "notes"
    assert run_udgraft("em", parsed_path, "-o", output, "--overwrite").exit_code == 0
    assert run_udgraft("em", parsed_path, "-o", output, "--iterations=1").exit_code == 0
    assert len(BigramModel.load(output).history) == 2


def test_help_states_the_max_sentence_length():
    assert f"over {MAX_SENTENCE_LENGTH} words" in " ".join(
        run_udgraft("em", "--help").stdout.split()
    )
