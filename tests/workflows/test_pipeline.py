import json
import shutil
import textwrap

import pytest

from support import INPUTS, assert_input_error, assert_valid_ud, run_udgraft
from udgraft.api import load
from udgraft.data.directory import SAMPLE_DATA
from udgraft.errors import InputError
from udgraft.io.files import compute_checksum
from udgraft.parser.metadata import compute_network_checksum
from udgraft.treebank.conllu import parse_conllu, read_conllu

FRENCH = SAMPLE_DATA / "ud/UD_French-Sample/fr_sample-ud-train.conllu"
RULES = """version 1
token ako'y => ako 'y
word sumulat=sulat => VERB
word le=zz => DET
word la=zz => DET
"""
TRAINED = "--set=pipeline.segmenter=trained"


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def rules(tmp_path):
    path = tmp_path / "mine.rules"
    path.write_text(RULES)
    return path


def run_command(*arguments, stdin=None):
    result = run_udgraft(*arguments, stdin=stdin)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def parse_text(model, text, *options):
    return [*parse_conllu(run_command("parse", model, "-", *options, stdin=text).split("\n")[:-1])]


def test_segmenter_trained_on_sequoia_splits_du_and_au(real_data, model, tmp_path):
    treebank = real_data / "ud/UD_French-Sequoia/fr_sequoia-ud-dev.conllu"
    run_command("pipeline", model, TRAINED, "--train", treebank)
    run_command("parse", model, INPUTS / "raw_multiword.txt", "-o", tmp_path / "out.conllu")
    (sentence,) = read_conllu(tmp_path / "out.conllu")
    assert " ".join(sentence.forms) == "Elle parle à le gardien de le phare ."
    assert [row.form for row in sentence.rows if row.span] == ["au", "du"]
    assert_valid_ud(tmp_path / "out.conllu")


def test_parsed_prose_of_every_language_is_valid_ud(real_data, tiny_model, tmp_path):
    lines = [path.read_text("utf-8").split("\n")[:4] for path in (real_data / "raw").glob("*.txt")]
    text = "\n\n".join(textwrap.fill(" ".join(head), break_long_words=False) for head in lines)
    run_command("parse", tiny_model, "-", "-o", tmp_path / "out.conllu", stdin=text)
    sentences = [*read_conllu(tmp_path / "out.conllu")]
    assert sum("# newpar" in sentence.comments for sentence in sentences) == len(lines) > 0
    assert_valid_ud(tmp_path / "out.conllu")


def test_stored_pipeline_is_used_and_options_override_it(model, tmp_path):
    network_checksum, model_checksum = compute_network_checksum(model), compute_checksum(model)
    run_command("pipeline", model, TRAINED, "--train", FRENCH)
    assert compute_network_checksum(model) == network_checksum
    assert compute_checksum(model) != model_checksum
    assert 'segmenter = "trained"' in run_command("pipeline", model)
    assert parse_text(model, "Il va au port.")[0].forms[2:4] == ["à", "le"]
    assert load(model).parse(["Il va au port."])[0].forms[2:4] == ["à", "le"]
    assert parse_text(model, "Il va au port.", "--segmenter=rules")[0].forms[2] == "au"
    assert parse_text(model, "Il va au port.", "--format=tokens")[0].forms[2:] == ["au", "port."]


def test_trained_segmenter_is_not_discarded_implicitly(model):
    run_command("pipeline", model, TRAINED, "--train", FRENCH)
    assert_input_error(
        run_udgraft("pipeline", model, "--set=pipeline.upos=input"), "would be discarded"
    )
    assert 'segmenter = "trained"' in run_command("pipeline", model)
    run_command("pipeline", model, "--set=pipeline.segmenter=auto")
    assert 'segmenter = "auto"' in run_command("pipeline", model)


def test_api_detects_conllu_strings_and_validates_layout(tiny_model):
    parser, path = load(tiny_model), INPUTS / "multiword_tokens.conllu"
    assert parser.parse(path.read_text("utf-8")) == parser.parse(read_conllu(path))
    with pytest.raises(InputError, match="requires a single string"):
        parser.parse(["Il va", "au port."], layout="prose")


def test_output_model_contains_rules_and_source_is_unchanged(tiny_model, rules, tmp_path):
    before = compute_checksum(tiny_model)
    options = [f"--set=pipeline.analyser={rules}", "--set=pipeline.lemma=analyser"]
    run_command("pipeline", tiny_model, *options, "--out", tmp_path / "copy")
    rules.unlink()
    moved = (tmp_path / "copy").rename(tmp_path / "moved")
    assert compute_checksum(tiny_model) == before
    (sentence,) = parse_text(moved, "ako'y sumulat")
    assert (sentence.forms[0], sentence.words[2].lemma) == ("ako", "sulat")
    assert parse_text(moved, "ako'y sumulat", "--analyser=") == parse_text(
        tiny_model, "ako'y sumulat"
    )


def test_input_columns_are_kept_and_blanks_are_predicted(tiny_model):
    text = "1\tIl\t_\tSYM\t_\t_\t2\tvocative\t_\t_\n2\tva\tXX\t_\t_\t_\t0\troot\t_\t_\n\n"
    (predicted,) = parse_text(tiny_model, text)
    (mixed,) = parse_text(tiny_model, text, "--upos=input", "--lemma=input", "--tree=input")
    assert [word.upos for word in mixed.words] == ["SYM", predicted.words[1].upos]
    assert [word.lemma for word in mixed.words] == [predicted.words[0].lemma, "XX"]
    assert [word.deprel for word in mixed.words] == ["vocative", "root"]
    partial = INPUTS / "partial_annotation.conllu"
    assert_input_error(run_udgraft("parse", tiny_model, partial, "--tree=input"), "line 5", "HEAD")


def test_evaluation_ignores_input_column_sources(model, rules, tmp_path):
    def compute_scores():
        run_command(
            "test",
            model,
            "--data",
            SAMPLE_DATA,
            "--langs=fr",
            "-o",
            tmp_path / "compute_scores.json",
        )
        return json.loads((tmp_path / "compute_scores.json").read_text())["Pooled"]

    default_scores = compute_scores()
    run_command("pipeline", model, "--set=pipeline.upos=input", "--set=pipeline.tree=input")
    assert compute_scores() == default_scores
    run_command(
        "pipeline", model, f"--set=pipeline.analyser={rules}", "--set=pipeline.lemma=analyser"
    )
    assert compute_scores()["Lemmas"]["f1"] < default_scores["Lemmas"]["f1"]


def test_reparsing_removes_synthetic_attributes(tiny_model):
    row = (
        "1\tOui\t_\t_\t_\t_\t0\troot\t_\tConfidence=0.120|Doubtful=Yes|Gloss=yes|TeacherHead=1\n\n"
    )
    assert parse_text(tiny_model, f"# synthetic = graft\n{row}")[0].rows[0].misc == "Gloss=yes"
    user_annotated = "1\tOui\t_\t_\t_\t_\t0\troot\t_\tConfidence=high|Doubtful=Yes\n\n"
    assert parse_text(tiny_model, user_annotated)[0].rows[0].misc == "Confidence=high|Doubtful=Yes"


def test_missing_inputs_are_reported_and_model_is_unchanged(model):
    run_command("pipeline", model, "--set=pipeline.segmenter=rules")
    before, text = compute_checksum(model), INPUTS / "raw_multiword.txt"
    assert_input_error(run_udgraft("pipeline", model, TRAINED), "requires a training treebank")
    assert_input_error(
        run_udgraft("pipeline", model, "--set=pipeline.segmenter=punkt"), "requires raw text"
    )
    assert_input_error(run_udgraft("pipeline", model, "--train", FRENCH), "--train requires")
    assert_input_error(run_udgraft("pipeline", model, "--set=pipeline.analyser=nowhere"), "nowhere")
    assert_input_error(run_udgraft("parse", model, text, "--segmenter=trained"), "udgraft pipeline")
    assert_input_error(
        run_udgraft("parse", model, text, "--lemma=analyser"), "requires pipeline.analyser"
    )
    assert compute_checksum(model) == before


def test_augment_generates_valid_trees_with_multiword_tokens(tiny_recipe, tiny_model, tmp_path):
    data = shutil.copytree(SAMPLE_DATA, tmp_path / "data")
    shutil.copy(data / "parallel/sample-br-fr.fr.txt", data / "raw/fr.txt")
    options = ["--recipe", tiny_recipe, "--data", data, "--ranks=1"]
    options += ["--langs=fr", "--sentences=30", "--out", tmp_path / "out", TRAINED]
    run_command("augment", *options, "--teacher", tiny_model)
    assert any(row.span for s in read_conllu(tmp_path / "out/fr.conllu") for row in s.rows)
    assert_valid_ud(tmp_path / "out/fr.conllu")
    assert_input_error(
        run_udgraft("augment", *options, "--set=data.withhold=['fr']"), "is withheld"
    )


def test_edited_rule_file_is_replaced_only_with_overwrite(model, rules, tmp_path):
    for destination, options in ((model, []), (tmp_path / "copy", ["--out", tmp_path / "copy"])):
        arguments = ["pipeline", model, f"--set=pipeline.analyser={rules}", *options]
        run_command(*arguments)
        run_command(*arguments)
        (stored_rules := destination / "pipeline/rules/mine.rules").write_text("word edited")
        assert_input_error(run_udgraft(*arguments), "mine.rules", "--overwrite")
        assert stored_rules.read_text() == "word edited"
        run_command(*arguments, "--overwrite")
        assert stored_rules.read_text() == RULES
    assert_input_error(run_udgraft(*arguments[:3], "--out", tmp_path, "--overwrite"), "--out")


@pytest.mark.parametrize("location", ["raw directory", "--data", "--held-out", "./data", "sibling"])
def test_held_out_words_do_not_reach_word_counts(model, rules, tmp_path, monkeypatch, location):
    data = shutil.copytree(INPUTS / "safety/leak", tmp_path / "project/data")
    test_file = data / "ud/UD_Tagalog-Mine/tl_mine-ud-test.conllu"
    raw = (data / "raw" if location == "raw directory" else tmp_path) / "corpus.txt"
    raw.write_text(textwrap.fill((data / "raw/fil.txt").read_text(), 40))
    monkeypatch.chdir(data.parent if location == "./data" else tmp_path)
    options = {
        "--data": ["--data", data],
        "--held-out": ["--held-out", test_file],
        "sibling": [TRAINED, "--train", shutil.copy(FRENCH, test_file.with_name("train.conllu"))],
    }.get(location, [])
    run_command("pipeline", model, f"--set=pipeline.analyser={rules}", "--raw", raw, *options)
    word_counts = json.loads((model / "pipeline/words.json").read_text())
    assert word_counts.keys() >= {"maganda", "tahimik"}
    assert word_counts.keys().isdisjoint({"tumakbo", "kahapon", "isda", "guro", "lolo"})


def test_parsing_clears_xpos_and_keeps_deps_only_with_the_input_tree(tiny_model):
    text = "1\tIl\t_\t_\tXX\t_\t2\tvocative\t2:obl\t_\n2\tva\t_\t_\tXX\t_\t0\troot\t0:root\t_\n\n"
    (parsed,) = parse_text(tiny_model, text)
    assert [word.xpos for word in parsed.words] == ["_", "_"]
    assert [word.deps for word in parsed.words] == [f"{w.head}:{w.deprel}" for w in parsed.words]
    assert parse_text(tiny_model, text, "--tree=input")[0].words[0].deps == "2:obl"
