import shutil

from support import assert_input_error, make_sentence, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.data.word_lists import WordEntry, write_word_list
from udgraft.parser.inventory import load_model_inventories
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.workflows.parse import load_predictor_on_device

LABEL_FILE = 'features = ["Tense"]\n[tags]\nINTJ = ["an", "ar"]\n'


def assert_restricted(sentences):
    words = [word for sentence in sentences for word in sentence.words]
    assert {word.upos for word in words if word.form.lower() in ("an", "ar")} == {"INTJ"}
    assert all(word.feats.partition("=")[0] in ("_", "Tense") for word in words)
    assert all(word.lemma.lower() == word.form.lower() for word in words)
    assert not any(":" in word.deprel for word in words)


def test_inventory_restricts_trees_and_student_and_grows_with_corrections(
    tiny_recipe, tiny_model, tmp_path
):
    data, out = shutil.copytree(SAMPLE_DATA, tmp_path / "data"), tmp_path / "out"
    (data / "labels").mkdir()
    write_word_list(data / "lexicon/words.br.json", [WordEntry("ti", "house", "n")])
    recipe = ("--recipe", tiny_recipe)
    command = ("augment", "--langs=br", "--teacher", tiny_model, *recipe, "--data", data)
    command += ("--out", out, "--ranks=1", "--student", "--method=self")
    command += ("--set=augment.infer_labels=true",)
    (label_file := data / "labels/Breton.toml").write_text(LABEL_FILE.replace("INTJ", "ART"))
    assert_input_error(run_udgraft(*command), "Breton.toml, line 3", "'ART'")
    label_file.write_text(LABEL_FILE)
    assert run_udgraft(*command).exit_code == 0

    trees, student = [*read_conllu(out / "br.conllu")], out / "student/model"
    assert_restricted(trees)
    assert load_model_inventories(student)["br"].tag_hints == {"ti": ["NOUN"]}
    predictor = load_predictor_on_device(student, "cpu", None, "fp32")
    english = [make_sentence("She has an old house and the children like it")]
    *identified, parsed_english = predictor.parse(trees + english)
    assert_restricted(identified)
    assert_restricted(predictor.parse(english, language="br"))
    assert parsed_english.words[2].upos != "INTJ"
    assert [parsed_english] == [*predictor.parse(english, language="en")]

    corrected = max(trees, key=len)
    corrected.comments.append("# checked = yes")
    corrected.words[0].feats = "Case=Voc"
    write_conllu(gold := tmp_path / "corrected.conllu", [corrected])
    result = run_udgraft("train", *recipe, "--init", student, "--train", gold, "--out", out / "new")
    assert result.exit_code == 0, result.stderr
    features = load_model_inventories(out / "new/model")["br"].features
    assert "Case=Voc" in features[corrected.words[0].upos]
