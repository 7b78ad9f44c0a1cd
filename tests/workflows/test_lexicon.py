"""Translation embeddings, their scope, and the selection of an encoder for each language."""

import math
import random
import shutil
from collections import Counter

import pytest
import torch
from tokenizers import Tokenizer
from transformers import BertConfig, BertModel, BertTokenizer

import udgraft
from support import assert_input_error, build_set_options, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.io.files import read_json, read_text
from udgraft.parser.encoder import Encoder
from udgraft.parser.metadata import read_model_metadata
from udgraft.parser.serialization import load_model
from udgraft.runs.recipe import LexiconSettings
from udgraft.text.tokenization import tokenize_line
from udgraft.training.lexicon import compute_translation_embeddings
from udgraft.treebank.conllu import read_conllu
from udgraft.workflows.encoder_selection import compute_code_length

LEXICON_OPTIONS = build_set_options(
    lexicon__max_words=100,
    lexicon__max_agreement=1,
    projection__encoder_aligner="none",  # Forces statistical alignment of so few pairs.
    training__epochs=1,
)


@pytest.fixture
def encoder(tiny_recipe):
    return Encoder.load(tiny_recipe.with_name("encoder"))


@pytest.fixture(scope="module")
def run_augment(tiny_recipe):
    def run(out, *arguments, langs="br"):
        options = ["--recipe", tiny_recipe, "--data", SAMPLE_DATA, "--ranks=1", "--out", out]
        result = run_udgraft("augment", "--langs", langs, *options, *arguments)
        assert result.exit_code == 0, result.stderr
        return result

    return run


@pytest.fixture(scope="module")
def student(run_augment, tmp_path_factory):
    out = tmp_path_factory.mktemp("lexicon") / "out"
    run_augment(out, *LEXICON_OPTIONS, "--student")
    return out / "student/model"


def get_token_ids(encoder, form, language):
    return encoder.splitter.split_words([form], language=language).ids.tolist()


def test_a_well_aligned_word_gets_the_mean_of_its_translations(encoder):
    glosses = {"Ki": {"a": 200.0}, "ki": {"a": 100.0, "b": 100.0, ".": 50.0}, "rare": {"a": 1.0}}
    words, (embedding,) = compute_translation_embeddings(
        encoder, glosses, LexiconSettings(max_words=10)
    )
    table = encoder.transformer.get_input_embeddings().weight.detach()
    a, b, subwords = (table[get_token_ids(encoder, form, "")].mean(0) for form in ("a", "b", "ki"))
    subword_weight = 0.1 + 0.9 / 401
    direction = (1 - subword_weight) * (0.75 * a + 0.25 * b) + subword_weight * subwords
    assert words == ["ki"]
    torch.testing.assert_close(embedding / embedding.norm(), direction / direction.norm())
    torch.testing.assert_close(embedding.norm(), 0.75 * a.norm() + 0.25 * b.norm())


def test_a_lexicon_applies_to_its_language_only_and_in_any_spelling(encoder):
    original_ids = get_token_ids(encoder, "kɛ'", "")
    encoder.add_lexicon("bm", ["kɛ'", "ké"], torch.ones(2, encoder.hidden_size))
    (first,), (second,) = (get_token_ids(encoder, form, "bm") for form in ("kɛ'", "ké"))
    assert second == first + 1
    assert [get_token_ids(encoder, form, "bm") for form in ("Kɛʼ", "kɛꞌ", "kè")] == 3 * [[first]]
    assert get_token_ids(encoder, "kɛ'", "fr") == get_token_ids(encoder, "kɛ'", "") == original_ids


def test_no_word_of_letters_is_an_unknown_token_after_transliteration(encoder):
    generator, unknown_id = random.Random(1), encoder.tokenizer.unk_token_id
    alphabets = ["ሀለሐመሠረ", "ᎠᎡᎢᎣ", "ⴰⴱⴳⴷ", "ᐃᐅᐊᐱ", "abɓɗŋꞌ", "ა", "a"]
    words = [
        "".join(generator.choices(alphabet, k=length))
        for alphabet in alphabets
        for length in (2, 7, 150)
    ]
    assert all(unknown_id in get_token_ids(encoder, word, "") for word in words[:12])
    known_ids = get_token_ids(encoder, "bonjour", "")
    encoder.enable_transliteration()
    assert not [word for word in words if unknown_id in get_token_ids(encoder, word, "")]
    assert get_token_ids(encoder, "ለመ", "") == get_token_ids(encoder, "leme", "")
    assert get_token_ids(encoder, "bonjour", "") == known_ids


def test_the_student_identifies_the_language_of_unseen_sentences(student):
    splitter = load_model(student).encoder.splitter
    breton = [
        tokenize_line(line).forms for line in read_text(SAMPLE_DATA / "raw/br.txt").splitlines()
    ]
    french = [s.forms for s in read_conllu(next(SAMPLE_DATA.glob("ud/*/fr*-test.conllu")))]
    identify = splitter.language_identifier.identify_language
    assert Counter(map(identify, breton))["br"] >= 0.9 * len(breton)
    assert "br" not in map(identify, french)
    assert [*splitter.lexicons] == ["br"]


def test_lang_selects_the_lexicon_in_the_command_and_the_api(student, tmp_path):
    (tmp_path / "story.txt").write_text(read_text(SAMPLE_DATA / "parallel/sample-br-fr.br.txt"))

    def parse_story(*options):
        return run_udgraft("parse", student, tmp_path / "story.txt", "--confidence", *options)

    as_breton, as_french = (parse_story("--lang", label).stdout for label in ("Breton", "fr"))
    assert as_breton != as_french
    sentences = udgraft.load(student, lang="fr").parse(read_text(tmp_path / "story.txt"), True)
    udgraft.write(tmp_path / "api.conllu", sentences)
    assert read_text(tmp_path / "api.conllu") == as_french
    assert_input_error(parse_story("--lang", "Bretno"), "Bretno")


def test_a_model_without_its_language_identifier_is_incomplete(student, tmp_path):
    copy = shutil.copytree(student, tmp_path / "model")
    (copy / "encoder/languages.safetensors").unlink()
    assert_input_error(run_udgraft("parse", copy, "-", stdin="Demat."), "languages.safetensors")


def test_a_language_that_the_encoder_knows_gets_no_embeddings(run_augment, student, tmp_path):
    teacher = student.parents[1] / "teacher/model"
    run_augment(tmp_path, *LEXICON_OPTIONS, "--set=lexicon.max_agreement=0", "--teacher", teacher)
    records = (read_json(run / "run.json")["stages"] for run in (tmp_path, student.parents[1]))
    known, unknown = (record["br lexicon of teacher"]["results"] for record in records)
    assert known["words"] == 0 < unknown["words"]


def test_a_sibling_run_reuses_an_equal_and_unmodified_teacher(run_augment, student):
    first = student.parents[1]
    second, third = (first.with_name(name) for name in ("second", "third"))
    options = [*LEXICON_OPTIONS, "--method=self"]
    assert "Already done: model" in run_augment(second, *options, langs="yo").stderr
    weights = "teacher/model/heads.safetensors"
    assert (first / weights).samefile(second / weights)
    assert "Reusing" not in run_augment(third, *options, "--set=seed=2", langs="yo").stderr


def test_code_length_counts_the_characters_of_an_unknown_word(tiny_recipe):
    tokenizer = Tokenizer.from_file(str(tiny_recipe.with_name("encoder") / "tokenizer.json"))
    expected = (3 * 2 + 6) / 4 * math.log2(tokenizer.get_vocab_size())
    assert compute_code_length(tokenizer, Counter({"ab": 3, "ሀለሐመሠረ": 1})) == pytest.approx(
        expected
    )


def test_auto_gives_each_language_its_teacher_and_one_student(run_augment, tiny_recipe, tmp_path):
    base = BertTokenizer.from_pretrained(tiny_recipe.with_name("encoder")).get_vocab()
    config = BertConfig.from_pretrained(tiny_recipe.with_name("encoder"))
    for name, codes in {"first": ["tl", "yo"], "second": ["br"], "unused": []}.items():
        words = [word for c in codes for word in read_text(SAMPLE_DATA / f"raw/{c}.txt").split()]
        tokens = dict.fromkeys([*sorted(base, key=base.get), *words])
        vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
        BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(tmp_path / name)
        config.vocab_size = len(vocabulary)
        BertModel(config).save_pretrained(tmp_path / name)
    candidates = [str(tmp_path / name) for name in ("second", "first", "unused")]
    options = build_set_options(model__encoder="auto", model__auto_encoders=candidates)
    run_augment(tmp_path / "out", *LEXICON_OPTIONS, *options, "--student", langs="br,tl,yo")
    encoders = {
        model.parent.name: read_model_metadata(model).settings.encoder.rpartition("/")[2]
        for model in (tmp_path / "out").glob("*/model")
    }
    assert encoders == {"teacher": "first", "teacher-1": "second", "student": "first"}
    stages = read_json(tmp_path / "out/run.json")["stages"]
    teachers = [stages[f"{code} trees"]["inputs"]["teacher"] for code in ("br", "tl", "yo")]
    assert teachers[0] != teachers[1] == teachers[2]
    assert "br" in load_model(tmp_path / "out/student/model").encoder.splitter.lexicons


def test_an_arm_without_a_lexicon_does_not_inherit_another_arms(
    run_augment, student, tiny_recipe, tmp_path, monkeypatch
):
    monkeypatch.setattr("udgraft.cli.experiment.write_and_print_report", lambda run: None)
    teacher = student.parents[1] / "teacher/model"
    options = [*LEXICON_OPTIONS, "--teacher", teacher]
    run_augment(tmp_path / "self", *options, "--method=self")
    options += build_set_options(experiment="{arms=['graft', 'self'], updates=1, curve_points=0}")
    options += ["--langs=br", "--data", SAMPLE_DATA, "--out", tmp_path / "run"]
    monkeypatch.setattr(  # Runs both arms' tree stages consecutively, on one cached teacher.
        "udgraft.workflows.runner.groupby", lambda stages, key: [("node", stages)]
    )
    result = run_udgraft("experiment", tiny_recipe, *options)
    assert result.exit_code == 0, result.stderr
    for method, expected in {"graft": student.parents[1], "self": tmp_path / "self"}.items():
        (treebank,) = tmp_path.glob(f"run/stages/trees-{method}-*/br.conllu")
        assert read_text(treebank) == read_text(expected / "br.conllu")
