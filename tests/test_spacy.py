"""The spaCy component."""

import pickle
import shutil
import tomllib
from importlib.metadata import EntryPoint

import pytest
import spacy
from hypothesis import given, settings, strategies

import udgraft
from manual import ROOT
from udgraft.text.pipeline import Pipeline

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
TEXTS = ["Otters swim daily. Herons wait by the river.", "", " \n", " Me a gar\n\nar  mor. "]


def create_pipeline(model, **config):
    nlp = spacy.blank("xx")
    nlp.add_pipe("udgraft", config={"model": str(model), "precision": "fp32", **config})
    return nlp


@pytest.fixture(scope="module")
def pipelines(tiny_model):
    # An editable install that predates the entry point does not list it.
    EntryPoint("udgraft", PROJECT["entry-points"]["spacy_factories"]["udgraft"], "").load()
    return {tokens: create_pipeline(tiny_model, tokens=tokens) for tokens in ("spacy", "udgraft")}


@pytest.mark.parametrize("tokens", ["spacy", "udgraft"])
def test_annotation_equals_that_of_the_api(pipelines, tiny_model, tokens):
    expected = udgraft.load(tiny_model, precision="fp32").parse(TEXTS[0])
    for span, sentence in zip(pipelines[tokens](TEXTS[0]).sents, expected, strict=True):
        for token, word in zip(span, sentence, strict=True):
            head = 0 if token.dep_ == "ROOT" else token.head.i - span.start + 1
            assert (token.text, token.lemma_, token.pos_) == (word.form, word.lemma, word.upos)
            assert (head, token.dep_.lower()) == (word.head, word.deprel)
            assert token.morph.to_dict() == word.features


@pytest.mark.parametrize("tokens", ["spacy", "udgraft"])
def test_pipe_shares_batches_and_equals_single_calls(pipelines, tokens, monkeypatch):
    nlp, calls = pipelines[tokens], []
    expected = [(nlp(text).to_json(), index) for index, text in enumerate(TEXTS)]
    stream = (parser := nlp.get_pipe("udgraft").parser).stream
    monkeypatch.setattr(parser, "stream", lambda sentences: calls.append(1) or stream(sentences))
    results = nlp.pipe(zip(TEXTS, range(len(TEXTS)), strict=True), as_tuples=True)
    assert [(doc.to_json(), index) for doc, index in results] == expected
    assert len(calls) == 1


@settings(max_examples=40)
@given(
    strategies.text(
        "aA.e\u0301é \t\r\n\xa0\ufeff\0\u200b\u200e\xad\u2028한\u1112\u1161猫😀#", max_size=25
    )
)
def test_any_text_is_preserved_and_fully_parsed(pipelines, text):
    for nlp in pipelines.values():
        doc = nlp(text)
        assert doc.text == text
        assert all(token.dep_ and token.pos_ for token in doc)
        assert all(sum(token.dep_ == "ROOT" for token in span) == 1 for span in doc.sents)


def test_existing_sentence_boundaries_are_kept(pipelines):
    nlp = pipelines["spacy"]
    doc = nlp.make_doc("Otters swim. Herons wait here")
    for token in doc:
        token.is_sent_start = token.i in (0, 4)
    assert [span.text for span in nlp(doc).sents] == ["Otters swim. Herons", "wait here"]


def test_multiword_token_is_split_only_if_its_words_spell_it(pipelines, monkeypatch):
    words = {"au": ["à", "le"], "dámelo": ["dá", "me", "lo"]}
    monkeypatch.setattr(
        type(Pipeline().segmenter),
        "split_multiword_tokens",
        lambda self, forms, analyser: [words.get(form, [form]) for form in forms],
    )
    doc = pipelines["udgraft"]("dámelo au parc")
    assert [token.text_with_ws for token in doc] == ["dá", "me", "lo ", "au ", "parc"]
    assert {*next(doc.sents).root.subtree} == {*doc}


def test_stored_pipeline_needs_no_original_model(pipelines, tiny_model, tmp_path):
    create_pipeline(shutil.copytree(tiny_model, tmp_path / "model")).to_disk(tmp_path / "nlp")
    shutil.rmtree(tmp_path / "model")
    nlp = spacy.load(tmp_path / "nlp")
    nlp.to_disk(tmp_path / "nlp")
    expected = pipelines["spacy"](TEXTS[0]).to_json()
    assert nlp(TEXTS[0]).to_json() == expected
    assert pickle.loads(pickle.dumps(nlp))(TEXTS[0]).to_json() == expected
