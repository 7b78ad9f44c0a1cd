import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save

from em.corpora import make_random_corpus
from support import make_sentence
from udgraft.em import model as model_module
from udgraft.em.fit import fit
from udgraft.em.model import BigramModel
from udgraft.errors import InputError
from udgraft.runs.recipe import EmSettings


@pytest.fixture(scope="module")
def model():
    return fit(make_random_corpus(40, 8), EmSettings(iterations=2), seed=1)


@pytest.mark.parametrize("head", ["w1", "w7", "unseen"])
def test_probabilities_sum_to_one_for_each_head_and_direction(model, head):
    dependents = [*model.vocabulary, "unknown"]
    scores = model.arc_scores([*dependents, head, *dependents])
    assert np.isfinite(scores).all()
    size, arcs = len(dependents), np.exp(scores)
    sums = [arcs[:size, 0].sum(), arcs[:size, size + 1].sum(), arcs[-size:, size + 1].sum()]
    assert_allclose(sums, 1, atol=1e-6)


def test_forms_are_lowercased_and_nfc_normalized():
    sentences = [make_sentence("\u00c9 \u00e9 e\u0301", [0, 1, 2])]
    model = fit(sentences, EmSettings(), seed=1)
    assert model.vocabulary == ["\u00e9"]
    assert model.frequencies[model.encode_forms(["E\u0301", "e"])].tolist() == [3, 0]


def test_unsmoothed_model_gives_unknown_words_zero_probability():
    model = fit([make_sentence("a b", [0, 1])], EmSettings(smoothing=0), seed=1)
    assert_allclose(np.exp(model.arc_scores(["a", "x"])), [[1, 0, 0], [0, 0, 0]], atol=1e-6)


def test_save_and_load_round_trip_is_byte_identical(model, tmp_path):
    model.save(tmp_path / "first")
    loaded = BigramModel.load(tmp_path / "first")
    loaded.save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert loaded.history == model.history
    forms = ["w1", "w2", "new", "w1"]
    assert np.array_equal(loaded.arc_scores(forms), model.arc_scores(forms))


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda _: b"",
        lambda _: save({"weights": np.ones(3)}),
        lambda data: data[:-10],
        lambda data: data[:-200] + bytes([data[-200] ^ 1]) + data[-199:],
        lambda data: data.replace(b"10.0", b"90.0", 1),
    ],
)
def test_load_rejects_a_corrupt_file(model, tmp_path, corrupt_bytes):
    path = tmp_path / "model"
    model.save(path)
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(InputError, match="corrupt, or not a udgraft bigram model"):
        BigramModel.load(path)


def test_load_rejects_a_missing_file_or_newer_format(model, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no such file"):
        BigramModel.load(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(model_module, "FORMAT_VERSION", model_module.FORMAT_VERSION + 1)
        model.save(tmp_path / "model")
    with pytest.raises(InputError, match="newer udgraft"):
        BigramModel.load(tmp_path / "model")
