import pytest

from stored.fixtures import FORMAT_1, MODEL
from support import INPUTS, assert_input_error, run_udgraft
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.validation import find_problems

VALID = """\
# sent_id = one
# text = Otters swim.
1\tOtters\totter\tNOUN\t_\tNumber=Plur\t2\tnsubj\t2:nsubj\t_
2\tswim\tswim\tVERB\t_\t_\t0\troot\t0:root\tSpaceAfter=No
3\t.\t.\tPUNCT\t_\t_\t2\tpunct\t2:punct\t_

"""
INVALID_INPUTS = {
    "unannotated": 3, "partial_annotation": 5, "several_roots": 11, "cycle_no_root": 10,
    "extra_blank_lines": 7, "missing_final_blank_line": 12, "bom_crlf": 1,
    "wrong_column_count": 10, "not_utf8": 8,
}  # fmt: skip


def list_problems(text, tmp_path):
    path = tmp_path / "checked.conllu"
    path.write_text(text)
    return [(problem.line, problem.cause) for problem in find_problems(path)]


@pytest.mark.parametrize("path", sorted(INPUTS.glob("*.conllu")), ids=lambda path: path.stem)
def test_first_problem_line_of_each_input_file(path):
    first_line = next((problem.line for problem in find_problems(path)), None)
    assert first_line == INVALID_INPUTS.get(path.stem)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("otter\t", "otte\u0301r\t", 3, "NFC"),
        ("otter\t", "ott\ufffdr\t", 3, "U+FFFD"),
        ("otter\t", "otter \t", 3, "trailing"),
        ("NOUN\t_", "NOUN\tN N", 3, "XPOS 'N N' may not contain whitespace"),
        ("NOUN", "noun", 3, "not a universal tag"),
        ("Number=Plur", "Number=Plur|Case=Nom", 3, "alphabetical"),
        ("Number=Plur", "Number=Plur|Number=Sing", 3, "more than once"),
        ("Number=Plur", "Number=Sing,Plur", 3, "alphabetical"),
        ("Number=Plur", "plural", 3, "Name=Value"),
        ("\tnsubj", "\tsubject", 3, "not a universal relation"),
        ("\tnsubj", "\tnsubj:a:b", 3, "one subtype"),
        ("2:nsubj", "2:nsubj|9:dep", 3, "not 0 or another node"),
        ("2:nsubj", "2:Nsubj", 3, "not valid"),
        ("2:nsubj", "3:dep|2:nsubj", 3, "sorted"),
        ("2:nsubj", "_", 3, "no path from the root to 1"),
        ("SpaceAfter=No", "_", 4, "add SpaceAfter=No"),
        ("SpaceAfter=No", "SpaceAfter=No|SpaceAfter=No", 4, "more than once"),
        ("2:punct\t_", "2:punct\tSpaceAfter=Yes", 5, "omit the entry"),
        ("\n\n", "\n3.2\tx\t_\t_\t_\t_\t_\t_\t2:dep\t_\n\n", 6, "should be 3.1"),
        ("# sent_id = one\n", "", 1, "sent_id"),
        ("= one", "= one two", 1, "whitespace"),
        ("= one", "= one\n# sent_id = two", 2, "a second sent_id"),
        ("= one", "= one\n# parallel_id = pud/1/alt2", 2, "must run 1, 2"),
        ("Otters swim.", "Otters dive.", 4, "the text has 'dive.'"),
        ("Otters swim.", "Otters swim. Yes", 5, "continues with 'Yes'"),
        ("Otters swim.", "Otters swim. ", 2, "ends with whitespace"),
    ],
)
def test_single_error_is_reported_once(old, new, line, message, tmp_path):
    [(actual_line, actual_message)] = list_problems(VALID.replace(old, new), tmp_path)
    assert actual_line == line
    assert message in actual_message


def test_validation_continues_after_an_error(tmp_path):
    malformed = VALID.replace("\tNOUN", "").replace("\tPUNCT", "")
    problems = list_problems(VALID + malformed + VALID.replace("VERB", "V"), tmp_path)
    assert [line for line, _ in problems] == [9, 11, 13, 16]


def test_the_command_checks_every_file_and_fails_if_one_has_a_problem():
    valid, invalid = INPUTS / "empty_nodes.conllu", INPUTS / "several_roots.conllu"
    assert run_udgraft("treebank", "check", valid).exit_code == 0
    result = run_udgraft("treebank", "check", INPUTS / "absent.conllu", invalid, valid)
    assert result.exit_code == 1
    assert "absent.conllu: No such file" in result.stdout
    assert f"{invalid}, line 11: sentence bad: several roots" in result.stdout
    assert f"{valid}: no problems" in result.stderr


@pytest.mark.parametrize(
    ("pattern", "is_valid"),
    [
        ("format-cases/valid/*", True),
        ("format-cases/invalid-level[345]*/*", True),
        ("format-cases/invalid-level[12]/*", False),
        ("ud/*/[byh]*-ud-test.conllu", True),
        ("ud/*/en_ewt-ud-test.conllu", True),
    ],
)
def test_verdicts_equal_the_official_ones(real_data, pattern, is_valid):
    verdicts = {path.name: not list(find_problems(path)) for path in real_data.glob(pattern)}
    assert verdicts
    assert verdicts == dict.fromkeys(verdicts, is_valid)


def test_parse_and_eval_preserve_or_reject_each_official_case(real_data, tmp_path):
    def read_tokens(path):
        return [(s.comments, [(row.id, row.form) for row in s.rows]) for s in read_conllu(path)]

    cases, output = sorted(real_data.glob("format-cases/*valid*/*")), tmp_path / "parsed.conllu"
    assert cases
    for path in cases:
        parsed = run_udgraft("parse", FORMAT_1 / MODEL, path, "-o", output)
        assert parsed.exit_code or read_tokens(output) == read_tokens(path)
        for result in (parsed, run_udgraft("eval", path, path)):
            if result.exit_code and path.stat().st_size:
                assert path.parent.name in ("invalid-level1", "invalid-level2")
                assert_input_error(result, f"{path}, line ")


@pytest.mark.parametrize(
    ("name", "phrase"), [("plus.conllup", "column header"), ("xl-full.conllu", "spreadsheet")]
)
def test_dialect_is_reported_once_and_its_rows_are_valid(name, phrase):
    messages = [problem.cause for problem in find_problems(INPUTS / "safety" / name)]
    assert sum(phrase in message for message in messages) == 1
    assert not [message for message in messages if message.startswith("sentence")]
