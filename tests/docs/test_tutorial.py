"""The tutorial's commands, run on the bundled sample and with a tiny encoder instead of LaBSE."""

import shutil
from pathlib import Path

import openpyxl

import udgraft
from manual import DOCS, read_code_blocks, split_command_lines
from support import assert_valid_ud, build_set_options, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.runs.loader import load_recipe
from udgraft.treebank.annotation import set_tree


def read_sample_lines(pattern):
    paths = sorted(SAMPLE_DATA.glob(pattern))
    return [line for path in paths for line in path.read_text("utf-8").splitlines()]


def write_tutorial_inputs():
    """Write the files that the tutorial's reader starts with, from the sample's text."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["Ilocano", "English"])
    sides = (read_sample_lines(f"parallel/sample-tl-en.{code}.txt") for code in ("tl", "en"))
    for pair in zip(*sides, strict=True):
        workbook.active.append(pair)
    workbook.save("sentences.xlsx")
    lines = read_sample_lines("raw/*.txt")
    paragraphs = (" ".join(lines[start : start + 20]) for start in range(3, len(lines), 20))
    Path("stories.txt").write_text("\n".join(paragraphs), "utf-8")
    Path("new-story.txt").write_text(" ".join(lines[:3]), "utf-8")


def correct_trees(path):
    """Simulate manual correction of `path` by attaching each word to the previous one."""
    sentences = list(udgraft.read(path))
    for sentence in sentences:
        set_tree(sentence, range(len(sentence)), ["dep"] * len(sentence))
        for word in sentence:
            word.upos, word.feats = "NOUN", "_"
    udgraft.write(path, sentences)
    return sentences


def test_tutorial_exports_corrections_and_refined_parser(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("udgraft.workflows.refine.DEFAULT_BATCH_WORDS", 150)
    write_tutorial_inputs()
    small_model_options = build_set_options(
        model__encoder=load_recipe(str(tiny_recipe)).model.encoder,
        model__layers="all",
        training__frozen_layers=0,
        machine__precision="fp32",
    )
    extra_options = {
        "augment": [*small_model_options, "--ranks=1", "--sentences=80"],
        "refine": build_set_options(training__head_rate=0.02, training__epochs=3),
    }
    corrected = []
    code = "".join(read_code_blocks(DOCS / "tutorial.md", "sh"))
    for _, command, *arguments in split_command_lines(code):
        if command == "fetch":
            shutil.copytree(SAMPLE_DATA / "ud", "data/ud")
            continue
        if command == "refine":
            corrected += correct_trees(arguments[1])
        result = run_udgraft(command, *arguments, *extra_options.get(command, []))
        assert result.exit_code == 0, result.stderr

    assert any(s.get_comment("text_en") for s in udgraft.read("out/ilo/ilo.conllu"))
    (treebank,) = Path("UD_Iloko-Field").glob("*.conllu")
    assert_valid_ud("out/ilo/ilo.conllu", treebank, "new-story.conllu")
    assert sorted(s.forms for s in udgraft.read(treebank)) == sorted(s.forms for s in corrected)
    shutil.copy("new-story.conllu", "expected.conllu")
    assert udgraft.score(correct_trees("expected.conllu"), "new-story.conllu")["LAS"].f1 > 50
