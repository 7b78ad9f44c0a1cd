import logging
import os
import subprocess
import sys
from xml.etree import ElementTree

import conllu
import pytest
import torch
import transformers

import udgraft
from support import INPUTS, assert_valid_ud, run_udgraft
from udgraft.parser import device

GOLD = INPUTS / "multiword_tokens.conllu"


@pytest.fixture(scope="module")
def parser(tiny_model):
    return udgraft.load(str(tiny_model))


def test_all_input_types_give_the_same_tree(parser, tmp_path):
    text = "Otters swim daily ."
    (parsed,) = parser.parse([text])
    tokens = udgraft.to_token_list(parsed)
    assert isinstance(tokens, conllu.TokenList)
    for equivalent in (text, text.split(), parsed, tokens):
        assert parser.parse([equivalent]) == [parsed]
    udgraft.write(tmp_path / "out.conllu", [parsed])
    assert_valid_ud(tmp_path / "out.conllu")


def test_string_input_is_segmented_like_a_file(parser, tiny_model, tmp_path):
    text = "Otters swim. Herons wait.\r\n"
    run_udgraft("parse", tiny_model, "-", "-o", tmp_path / "out.conllu", stdin=text)
    assert parser.parse(text) == list(udgraft.read(tmp_path / "out.conllu"))
    assert (len(parser.parse(text)), len(parser.parse(text, layout="text"))) == (2, 1)
    with pytest.raises(udgraft.InputError, match="prose"):
        parser.parse(text, layout="lines")


def test_parse_matches_cli_and_does_not_mutate_input(parser, tiny_model, tmp_path):
    gold = list(udgraft.read(GOLD))
    parsed = parser.parse(gold)
    assert gold == list(udgraft.read(GOLD))
    run_udgraft("parse", tiny_model, GOLD, "-o", tmp_path / "out.conllu")
    assert udgraft.score(gold, parsed) == udgraft.score(str(GOLD), tmp_path / "out.conllu")


def test_stream_consumes_input_lazily(parser):
    sentences = iter(["a b c d e f g h"] * 100_000)
    next(parser.stream(sentences))
    assert len(list(sentences)) > 80_000


@pytest.mark.parametrize("sentence", ["", [], ["a", ""], ["a\tb"]])
def test_empty_sentences_and_invalid_forms_are_rejected(parser, sentence):
    with pytest.raises(udgraft.InputError, match="sentence 1"):
        parser.parse([sentence])


def test_score_does_not_import_torch():
    program = "import sys, udgraft; udgraft.score(*sys.argv[1:]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, GOLD, GOLD]) == b"False\n"


def test_single_sentence_is_accepted_without_a_list(tiny_model):
    parser = udgraft.load(tiny_model)
    (sentence,) = parser.parse("Un\u2028deux trois")
    tokens = udgraft.to_token_list(sentence)
    assert parser.parse(sentence) == parser.parse(tokens) == [sentence]
    assert udgraft.score([tokens], [sentence])["LAS"].f1 == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decoder": "Eisner"}, "mst, eisner"),
        ({"device": "gpu"}, "device='gpu' is not one of"),
        ({"device": "cuda:99"}, "GPU"),
    ],
)
def test_load_rejects_invalid_arguments(tiny_model, options, message):
    with pytest.raises(udgraft.InputError, match=message):
        udgraft.load(tiny_model, **options)


def test_load_and_parse_leave_process_state_unchanged(tiny_model, monkeypatch):
    def get_process_state():
        return (
            torch.get_num_threads(),
            torch.get_rng_state().tolist(),
            transformers.logging.get_verbosity(),
            transformers.logging.is_progress_bar_enabled(),
            [*logging.getLogger().handlers],
            dict(os.environ),
        )

    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(device, "_disable_malloc_trimming", lambda: pytest.fail("calls mallopt"))
    transformers.logging.set_verbosity_warning()
    transformers.logging.enable_progress_bar()
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        expected = get_process_state()
        udgraft.load(tiny_model, device="cpu").parse(["Otters swim daily ."] * 300)
        assert get_process_state() == expected
    finally:
        torch.set_num_threads(thread_count)


def test_sentence_iterates_prints_and_maps_features(capsys):
    sentences = [*udgraft.read(GOLD)]
    for sentence in sentences:
        print(sentence)
        expected = [
            t["feats"] or {} for t in udgraft.to_token_list(sentence) if type(t["id"]) is int
        ]
        assert [word.features for word in sentence] == expected
        assert len(sentence) == len(expected)
    assert capsys.readouterr().out == GOLD.read_text("utf-8")


def test_notebook_displays_the_tree_with_escaped_text(parser):
    from IPython.core.formatters import DisplayFormatter

    forms = ["<script>", "a&b", "</svg>"]
    html = DisplayFormatter().format(parser.parse([forms])[0])[0]["text/html"]
    texts = ElementTree.fromstring(html).iterfind(".//{*}text[@class='form']")
    assert [text.text for text in texts] == forms
    assert udgraft.Sentence([])._repr_html_() is None
