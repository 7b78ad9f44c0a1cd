"""The limits of docs/limits.md, under memory and CPU time limits."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest

from stored.fixtures import FORMAT_1, MODEL
from support import assert_input_error, build_udgraft_command, run_udgraft
from udgraft.em.corpus import MAX_SENTENCE_LENGTH as EM_MAX_WORDS
from udgraft.io.files import MAX_COMBINING_MARKS, MAX_LINE_CHARACTERS
from udgraft.parser.batching import MAX_SENTENCE_WORDS
from udgraft.parser.tokenization import MAX_SUBWORDS_PER_WORD
from udgraft.projection.aligners import MAX_HMM_WORDS
from udgraft.text.pipeline import MAX_SENTENCE_TOKENS
from udgraft.treebank.conllu import MAX_SENTENCE_LINES

MAX_MEMORY_BYTES, MAX_CPU_SECONDS = 400 * 2**20, 15


def format_chain_tree(forms):
    rows = (f"{n}\t{form}\t_\tnoun\t_\t_\t{n - 1}\tdep\t_\t_\n" for n, form in enumerate(forms, 1))
    return f"{''.join(rows)}\n"


def run_check_with_limits(path):
    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))

    command = build_udgraft_command("treebank", "check", path)
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=set_resource_limits)
    assert result.returncode == 1
    assert "problem" in result.stderr
    return result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
class TestResourceLimits:
    def test_endless_line_is_rejected(self):
        assert "longer than 1,000,000 characters" in run_check_with_limits("/dev/zero")

    def test_excess_combining_marks_are_rejected(self, tmp_path):
        (tmp_path / "a").write_text(format_chain_tree(["a" + "\u0301\u0323" * 400_000]), "utf-8")
        assert "line 1: a letter has over 1,000 combining" in run_check_with_limits(tmp_path / "a")

    def test_error_in_every_word_of_long_sentence_is_reported(self, tmp_path):
        (tmp_path / "a").write_text(format_chain_tree("a" * 50_000))
        assert "line 50000: UPOS" in run_check_with_limits(tmp_path / "a")

    def test_endless_sentence_is_rejected(self, tmp_path):
        (tmp_path / "a").write_text("#\n" * (MAX_SENTENCE_LINES + 1))
        assert "no blank line in 100,000 lines" in run_check_with_limits(tmp_path / "a")


@pytest.mark.parametrize(
    ("limit", "make_line", "message"),
    [
        (MAX_LINE_CHARACTERS - 1, lambda size: "a" * size, "longer than"),
        (MAX_COMBINING_MARKS, lambda size: "q" + "\u0301" * size, "combining marks"),
        (MAX_SENTENCE_WORDS, lambda size: "a " * size, "split it"),
    ],
    ids=["word", "marks", "sentence"],
)
def test_parser_accepts_limit_and_rejects_larger_input(limit, make_line, message):
    arguments = ["parse", FORMAT_1 / MODEL, "-", "--format=tokens"]
    rows = run_udgraft(*arguments, stdin=f"{make_line(limit)}\n").stdout.splitlines()[3:-1]
    assert [row.split("\t")[1] for row in rows] == make_line(limit).split()
    assert_input_error(
        run_udgraft(*arguments, stdin=f"{make_line(limit + 1)}\n"), "line 1", message
    )


def test_manual_lists_limit_constants():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text("utf-8")
    for limit in (
        f"{MAX_LINE_CHARACTERS:,} characters",
        f"{MAX_COMBINING_MARKS:,} combining marks",
        f"{MAX_SUBWORDS_PER_WORD} subwords",
        f"{MAX_SENTENCE_LINES:,} lines",
        f"{MAX_SENTENCE_WORDS:,} words",
        f"{MAX_SENTENCE_TOKENS} tokens",
        f"{EM_MAX_WORDS} words",
        f"{MAX_HMM_WORDS} words",
    ):
        assert f"| {limit} |" in page
