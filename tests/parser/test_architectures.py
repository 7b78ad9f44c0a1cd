"""The parser architectures and their optional input features."""

import pytest

from support import (
    INPUTS,
    NO_DROPOUT,
    assert_input_error,
    assert_valid_ud,
    build_set_options,
    run_udgraft,
)
from udgraft.api import load
from udgraft.data.directory import SAMPLE_DATA
from udgraft.treebank.annotation import get_confidence
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.structure import has_crossing_arcs

SMALL_TREEBANK = INPUTS / "multiword_tokens.conllu"
FRENCH = SAMPLE_DATA / "ud/UD_French-Sample/fr_sample-ud-train.conllu"
OVERFIT_OPTIONS = build_set_options(training__epochs=80, training__encoder_rate=3e-3, **NO_DROPOUT)
ARCHITECTURES = {
    "arc-standard": {"parser": "arc-standard", "upos_input": "predicted"},
    "arc-eager": {"parser": "arc-eager", "sentence_embedding": "true", "super_tokens": "true"},
    "stanza": {"stanza_terms": "true", "upos_input": "gold", "super_tokens": "true"},
}


@pytest.fixture(scope="module")
def models(tiny_recipe, tmp_path_factory):
    directory = tmp_path_factory.mktemp("family")
    for name, settings in ARCHITECTURES.items():
        options = build_set_options(**{f"model__{key}": value for key, value in settings.items()})
        options += ["--recipe", tiny_recipe, "--train", SMALL_TREEBANK, "--out", directory / name]
        result = run_udgraft("train", *options, *OVERFIT_OPTIONS)
        assert result.exit_code == 0, result.stderr
    return {name: directory / name / "model" for name in ARCHITECTURES}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_fits_its_training_data(models, name):
    assert run_udgraft("parse", models[name], SMALL_TREEBANK).stdout == SMALL_TREEBANK.read_text()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_parse_is_independent_of_the_batch(models, name):
    parser, sentences = load(models[name], precision="fp32"), [*read_conllu(FRENCH)][:12]
    assert parser.parse(sentences) == [parser.parse([sentence])[0] for sentence in sentences]


@pytest.mark.parametrize("name", ["arc-standard", "arc-eager"])
def test_transition_parser_outputs_valid_projective_trees(models, name, tmp_path):
    output = tmp_path / "parsed.conllu"
    run_udgraft("parse", models[name], SAMPLE_DATA / "raw/yo.txt", "--confidence", "-o", output)
    assert_valid_ud(output)
    sentences = [*read_conllu(output)]
    assert not any(has_crossing_arcs([word.head for word in s.words]) for s in sentences)
    assert 0 <= min(get_confidence(word) for s in sentences for word in s.words) < 0.9


def test_transition_parser_is_rejected_as_teacher_and_rejects_a_decoder(models, tmp_path):
    model = models["arc-eager"]
    assert_input_error(
        run_udgraft("parse", model, SMALL_TREEBANK, "--decoder", "mst"), "graph-based"
    )
    options = ["--langs", "br", "--ranks", 1, "--teacher", model, "--out", tmp_path]
    assert_input_error(run_udgraft("augment", *options), "transition-based")


def test_transition_parser_trains_on_partial_and_non_projective_trees(tiny_recipe, tmp_path):
    crossing = next(read_conllu(FRENCH))
    for word, head in zip(crossing.words, [3, 4, 0, *[3] * 50], strict=False):
        word.head = head
    write_conllu(tmp_path / "crossing.conllu", [crossing])
    files = [INPUTS / "partial_annotation.conllu", tmp_path / "crossing.conllu"]
    options = build_set_options(model__parser="arc-eager", training__batch_subwords=1)
    result = run_udgraft(
        "train", "--recipe", tiny_recipe, "--train", *files, *options, "--out", tmp_path / "run"
    )
    assert result.exit_code == 0, result.stderr


def test_only_gold_upos_input_reads_tags_and_upos_is_not_scored(models):
    sentences = [*read_conllu(FRENCH)]
    retagged = [sentence.copy() for sentence in sentences]
    for word in (word for sentence in retagged for word in sentence.words):
        word.upos = "NOUN"

    def predict_heads(name, inputs):
        return [[word.head for word in s.words] for s in load(models[name]).parse(inputs)]

    assert predict_heads("arc-standard", sentences) == predict_heads("arc-standard", retagged)
    assert predict_heads("stanza", sentences) != predict_heads("stanza", retagged)
    assert {w.upos for s in load(models["stanza"]).parse(retagged) for w in s.words} == {"NOUN"}
    assert "_" not in {w.upos for w in load(models["stanza"]).parse(["Il dort ."])[0].words}
    assert "UPOS" not in run_udgraft("test", models["stanza"], "--data", SAMPLE_DATA).stdout


def test_incompatible_architecture_settings_are_rejected(models, tiny_recipe, tmp_path):
    train = ["train", "--recipe", tiny_recipe, "--train", SMALL_TREEBANK, "--out", tmp_path]
    conflicting_options = [
        *build_set_options(model__parser="arc-standard"),
        "--init",
        models["arc-eager"],
    ]
    assert_input_error(
        run_udgraft(*train, *conflicting_options), "cannot continue with arc-standard"
    )
    tagger = build_set_options(data__tags_only="true", model__upos_input="gold")
    assert_input_error(run_udgraft(*train, *tagger), "data.tags_only")
