"""Profiles and the user's tokens, from `augment` through the student to `parse` and the API."""

import random
import shutil

import pytest

import udgraft
from support import INPUTS, build_set_options, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.io.files import read_json
from udgraft.parser.encoder import Encoder
from udgraft.parser.metadata import load_pipeline
from udgraft.treebank.conllu import parse_conllu, read_conllu

CASES = INPUTS / "orthography"
WORDS = ["ne", "t+ma", "p+kaxe", "tsi+ki", "m+te", "waki", "x+ka", "tsie", "niuk+", "ti=wa"]
EXPECTED = [["Ne", "t+ri", "p+kaniu", "m+k+", "tsie", "."], ["Ik+", "p+tixuawe", "."]]


def generate_sentences(words=WORDS):
    generator = random.Random(1)
    return [generator.sample(words, 5) for _ in range(40)]


def run_augment(directory, recipe, teacher, files, *options):
    """Run `augment` for Wixarika on `files`, and return the synthetic sentences."""
    data = directory / "data"
    shutil.copytree(SAMPLE_DATA / "ud/UD_English-Sample", data / "ud/UD_English-Sample")
    for name, text in files.items():
        (data / name).parent.mkdir(exist_ok=True)
        (data / name).write_text(text, "utf-8")
    arguments = ["--langs=hch", "--recipe", recipe, "--teacher", teacher, "--data", data]
    result = run_udgraft("augment", *arguments, "--ranks=1", "--out", directory / "run", *options)
    assert result.exit_code == 0, result.stderr
    return [*read_conllu(directory / "run/hch.conllu")]


def parse_forms(model, path, *options):
    result = run_udgraft("parse", model, path, "--format=paragraphs", *options)
    assert result.exit_code == 0, result.stderr
    return [sentence.forms for sentence in parse_conllu(result.stdout.splitlines())]


def test_student_applies_the_profile_of_the_identified_language(tiny_recipe, tiny_model, tmp_path):
    text = "".join(f"{' '.join(words)}.\n" for words in generate_sentences())
    options = ["--method=self", "--student", '--set=pipeline.letters={hch="="}']
    trees = run_augment(tmp_path, tiny_recipe, tiny_model, {"raw/hch.txt": text}, *options)
    assert {form for tree in trees for form in tree.forms} == {*WORDS, "."}
    results = read_json(tmp_path / "run/run.json")["stages"]["hch text"]["results"]
    assert results["orthography"]["medial"] == "+="

    student, path = tmp_path / "run/student/model", CASES / "sign_as_letter.txt"
    assert parse_forms(student, path) == EXPECTED
    assert "+" in parse_forms(student, path, "--lang=en")[0]
    sentences = udgraft.load(student).parse(["Ik+ p+tixuawe.", "The cat+the dog are in the house"])
    assert sentences[0].forms == EXPECTED[1]
    assert "+" in sentences[1].forms


def test_existing_model_gets_letters_from_raw_text_or_an_option(tiny_model, tmp_path):
    path, raw = CASES / "sign_as_letter.txt", tmp_path / "raw.txt"
    assert parse_forms(tiny_model, path, "--letters=+") == EXPECTED
    raw.write_text("\n".join(map(" ".join, generate_sentences())))
    result = run_udgraft(
        "pipeline", tiny_model, "--raw", raw, "--lang=hch", "--out", tmp_path / "m"
    )
    assert result.exit_code == 0, result.stderr
    assert parse_forms(tmp_path / "m", path) == EXPECTED
    assert {"hch", "fr"} <= load_pipeline(tmp_path / "m").orthographies.keys()


def format_conllu(words):
    """Return a sentence whose first two words form a multiword token."""
    rows = [("1-2", words[0] + words[1]), *enumerate(words, 1)]
    return "".join(f"{word_id}\t{form}" + "\t_" * 8 + "\n" for word_id, form in rows) + "\n"


@pytest.mark.parametrize("suffix", ["txt", "conllu"])
def test_augment_retains_the_tokens_of_the_user(suffix, tiny_recipe, tiny_model, tmp_path):
    sentences = generate_sentences(["ne", "(wa)", "ki,", "tsi.e", "-ma", "ta"])
    if suffix == "txt":
        text, options = (
            "\n".join(map(" ".join, sentences)),
            build_set_options(text__layout="tokens"),
        )
    else:
        text, options = "".join(map(format_conllu, sentences)), []
    files = {f"raw/hch.{suffix}": text}
    trees = run_augment(tmp_path, tiny_recipe, tiny_model, files, "--method=self", *options)
    assert len(trees) == 20
    assert all(tree.forms in sentences for tree in trees)
    assert all((tree.rows[0].id == "1-2") == (suffix == "conllu") for tree in trees)


def test_augment_and_refine_use_the_segmenter_of_the_teacher(tiny_recipe, tiny_model, tmp_path):
    sentences = [["ne", "waki", *words] for words in generate_sentences(["a", "e", "i", "u", "ti"])]
    (gold := tmp_path / "gold.conllu").write_text("".join(map(format_conllu, sentences)))
    options = ["--set=pipeline.segmenter=trained", "--train", gold, "--lang=hch"]
    assert run_udgraft("pipeline", tiny_model, *options, "--out", tmp_path / "m").exit_code == 0
    files = {"raw/hch.txt": "".join(f"newaki {' '.join(words[2:])}\n" for words in sentences)}
    trees = run_augment(tmp_path, tiny_recipe, tmp_path / "m", files, "--method=self")
    assert {tuple(tree.forms[:2]) for tree in trees} == {("ne", "waki")}

    (gold := tmp_path / "new.conllu").write_text("1\tti\tti\tX\t_\t_\t0\troot\t_\t_\n\n")
    (run,) = (path.parent for path in tmp_path.glob("*/plan.json"))
    run_udgraft("refine", run, gold, "--checked=all", "--set=training.epochs=1")
    assert udgraft.load(run / "refine/hch/model").parse("newaki a")[0].forms == ["ne", "waki", "a"]


def test_apostrophes_are_one_letter_and_stay_as_typed(tiny_model):
    forms = [f"k{apostrophe}o" for apostrophe in "'’ʼʻꞌ"]
    splitter = Encoder.load(tiny_model / "encoder").splitter
    assert len({splitter.split_words([form]).ids.tobytes() for form in forms}) == 1
    assert udgraft.load(tiny_model).parse([" ".join(forms)])[0].forms == forms


def test_sentences_in_an_unknown_script_get_different_scores(tiny_model):
    result = run_udgraft("parse", tiny_model, CASES / "unknown_script.am.txt", "--confidence")
    first, second = parse_conllu(result.stdout.splitlines())
    confidences = ([word.get_misc("Confidence") for word in s.words] for s in (first, second))
    assert next(confidences) != next(confidences)


def test_pairs_in_an_unknown_script_get_different_links(tiny_recipe):
    paths = (CASES / f"unknown_script.{code}.txt" for code in ("en", "am"))
    options = ["--scores", "--encoder", tiny_recipe.parent / "encoder", "--layer=2"]
    result = run_udgraft("project", "align", *paths, *options)
    assert result.exit_code == 0, result.stderr
    assert len({*result.stdout.splitlines()}) == 2
