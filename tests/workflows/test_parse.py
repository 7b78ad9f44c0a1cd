import json
import shutil
import subprocess
import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from support import INPUTS, assert_input_error, assert_valid_ud, build_udgraft_command, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.parser import optimization
from udgraft.parser.batching import MAX_SENTENCE_WORDS
from udgraft.treebank.conllu import parse_conllu, read_conllu
from udgraft.treebank.structure import validate_tree

PARSABLE = """zero_subwords over_512_subwords giant_token multiword_tokens multiword_tokens_lost
empty_nodes spaces_in_forms hash_underscore_forms comments_and_misc unannotated partial_annotation
several_roots cycle_no_root extra_blank_lines missing_final_blank_line bom_crlf""".split()  # noqa: SIM905


def get_unpredicted_fields(sentence):
    rows = [
        (row.id, row.form, row.misc) if row.is_word else replace(row, deps="_")
        for row in sentence.rows
    ]
    return sentence.comments, rows


def run_parse(model, *arguments, stdin=None):
    result = run_udgraft("parse", model, *arguments, stdin=stdin)
    assert result.exit_code == 0, result.stderr
    return list(parse_conllu(result.stdout.split("\n")[:-1])), result.stderr


@pytest.mark.parametrize("name", PARSABLE)
def test_only_predicted_and_stale_columns_change(tiny_model, tmp_path, name):
    source, output = INPUTS / f"{name}.conllu", tmp_path / "out.conllu"
    run_parse(tiny_model, source, "-o", output)
    assert [*map(get_unpredicted_fields, read_conllu(output))] == [
        *map(get_unpredicted_fields, read_conllu(source))
    ]
    for sentence in read_conllu(output):
        validate_tree(sentence)
        assert all((word.head == 0) == (word.deprel == "root") for word in sentence.words)
    assert_valid_ud(output)


@pytest.mark.parametrize(
    ("name", "phrases"),
    [("wrong_column_count", ["line 10", "9 tab-separated"]), ("not_utf8", ["line 8", "0xE2"])],
)
def test_invalid_input_is_rejected_without_output(tiny_model, tmp_path, name, phrases):
    result = run_udgraft(
        "parse", tiny_model, INPUTS / f"{name}.conllu", "-o", tmp_path / "out.conllu"
    )
    assert_input_error(result, f"{name}.conllu", *phrases)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["long_among_short", "raw_multiword", "raw_whitespace", "empty"])
def test_raw_text_characters_are_preserved_in_order(tiny_model, tmp_path, name):
    source, output = INPUTS / f"{name}.txt", tmp_path / "out.conllu"
    _, messages = run_parse(tiny_model, source, "-o", output)
    lines = source.read_text("utf-8-sig").split("\n")
    expected = ["".join(line.split()) for line in lines if line.strip()]
    assert ["".join(sentence.forms) for sentence in read_conllu(output)] == expected
    assert "Contractions are not split" in messages
    assert_valid_ud(output)


def test_replacement_character_is_kept_with_warning(tiny_model):
    (sentence,), messages = run_parse(tiny_model, INPUTS / "raw_replacement_character.txt")
    assert sentence.forms == ["Otters", "\ufffd", "swim", "daily", "."]
    assert "line 1: U+FFFD" in messages


def test_stdin_format_is_detected(tiny_model):
    source = INPUTS / "multiword_tokens.conllu"
    assert (
        run_parse(tiny_model, "-", stdin=source.read_bytes())[0] == run_parse(tiny_model, source)[0]
    )
    sentences, _ = run_parse(tiny_model, "-", "--format=tokens", stdin="# 1 a.\n")
    assert sentences[0].forms == ["#", "1", "a."]


def test_nfd_and_nfc_forms_give_the_same_analysis(tiny_model):
    text = (INPUTS / "multiword_tokens.conllu").read_text("utf-8")
    composed, decomposed = (
        run_udgraft("parse", tiny_model, "-", stdin=unicodedata.normalize(form, text)).stdout
        for form in ("NFC", "NFD")
    )
    assert composed != decomposed
    assert unicodedata.normalize("NFC", decomposed) == composed


def test_confidence_is_appended_to_misc_once(tiny_model):
    first_output = run_udgraft(
        "parse", tiny_model, INPUTS / "comments_and_misc.conllu", "--confidence"
    ).stdout
    sentences, _ = run_parse(tiny_model, "-", "--confidence", stdin=first_output)
    first_word = sentences[0].words[0]
    assert (
        first_word.misc
        == f"Gloss=bread maker|Checked|Confidence={first_word.get_misc('Confidence')}"
    )
    assert all(0 < float(w.get_misc("Confidence")) <= 1 for s in sentences for w in s.words)


def test_overlong_sentence_error_gives_its_line(tiny_model):
    result = run_udgraft("parse", tiny_model, "-", stdin="a b\n" + "a " * (MAX_SENTENCE_WORDS + 1))
    assert_input_error(result, "line 2", "3,001 words")


def test_input_is_never_overwritten(tiny_model, tmp_path):
    source = shutil.copy(INPUTS / "unannotated.conllu", tmp_path)
    assert_input_error(run_udgraft("parse", tiny_model, source, "-o", source), "is also an input")


def test_edited_output_is_replaced_only_with_overwrite(tiny_model, tmp_path):
    output = tmp_path / "story.conllu"
    arguments = [INPUTS / "raw_multiword.txt", "-o", output]
    for _ in range(2):
        run_parse(tiny_model, *arguments)
    original = output.read_bytes()
    output.write_bytes(b"# corrected\n" + original)
    assert_input_error(run_udgraft("parse", tiny_model, *arguments), "modified", "--overwrite")
    assert output.read_bytes() == b"# corrected\n" + original
    run_parse(tiny_model, *arguments, "--overwrite")
    assert output.read_bytes() == original


def test_user_file_is_not_replaced_by_parse_or_test(tiny_model, tmp_path):
    gold = shutil.copy(INPUTS / "multiword_tokens.conllu", tmp_path)
    for command, source in (("parse", INPUTS / "empty.txt"), ("test", f"--data={SAMPLE_DATA}")):
        assert_input_error(run_udgraft(command, tiny_model, source, "-o", gold), "--overwrite")
    assert [*read_conllu(Path(gold))] == [*read_conllu(INPUTS / "multiword_tokens.conllu")]


def test_gold_xpos_and_deps_do_not_survive_parsing(tiny_model):
    rows = [
        "1\tOtters\t_\t_\tNNS\t_\t2\tnsubj\t2:nsubj:x",
        "2\tswim\t_\t_\tVBP\t_\t0\troot\t0:root",
    ]
    (sentence,), _ = run_parse(tiny_model, "-", stdin="".join(f"{row}\t_\n" for row in rows) + "\n")
    for word in sentence.words:
        assert (word.xpos, word.deps) == ("_", f"{word.head}:{word.deprel}")


def test_model_is_relocatable_and_corrupt_or_newer_model_is_rejected(tiny_model, tmp_path):
    moved, source = shutil.copytree(tiny_model, tmp_path / "moved"), INPUTS / "raw_multiword.txt"
    assert run_parse(moved, source)[0] == run_parse(tiny_model, source)[0]
    for name in ("heads.safetensors", "encoder/model.safetensors"):
        (moved / name).write_bytes((moved / name).read_bytes()[:-100])
        assert_input_error(run_udgraft("parse", moved, source), name.split("/")[0])
    (moved / "udgraft.json").write_text(json.dumps({"format": 99}))
    assert_input_error(run_udgraft("parse", moved, source), "needs a newer udgraft")
    assert_input_error(run_udgraft("parse", tiny_model.parent, source), "did you mean")


@pytest.mark.skipif(
    not optimization.supports_onednn(torch.device("cpu")), reason="needs an x86 CPU"
)
def test_int8_trees_approximate_fp32(tiny_model):
    source = SAMPLE_DATA / "ud/UD_French-Sample/fr_sample-ud-train.conllu"
    fp32_words, int8_words = (
        [
            word
            for s in run_parse(tiny_model, source, "--precision", precision)[0]
            for word in s.words
        ]
        for precision in ("fp32", "int8")
    )
    assert sum(a == b for a, b in zip(fp32_words, int8_words, strict=True)) > 0.95 * len(fp32_words)


def test_int8_is_rejected_on_unsupported_cpu(tiny_model, monkeypatch):
    monkeypatch.setattr(optimization, "supports_onednn", lambda _: False)
    result = run_udgraft("parse", tiny_model, INPUTS / "empty_nodes.conllu", "--precision=int8")
    assert_input_error(result, "x86")


def test_libraries_write_nothing_to_stderr(tiny_model):
    command = build_udgraft_command("parse", tiny_model, INPUTS / "multiword_tokens.conllu")
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
