import json
import shutil

import numpy as np
import pytest
import torch

import udgraft
from support import (
    assert_input_error,
    assert_valid_ud,
    build_set_options,
    compute_max_weight_difference,
    run_udgraft,
)
from udgraft.data.directory import SAMPLE_DATA
from udgraft.data.sources import Sources, TreebankFiles
from udgraft.parser.inventory import LabelInventory
from udgraft.parser.language_identification import LanguageIdentifier
from udgraft.parser.metadata import load_pipeline, read_model_metadata
from udgraft.parser.optimization import optimize_for_inference, supports_onednn
from udgraft.parser.predictor import Predictor
from udgraft.parser.serialization import load_model, save_model
from udgraft.parser.stepped_lstm import SteppedLstm
from udgraft.runs.recipe import PipelineSettings, Recipe
from udgraft.text.pipeline import Pipeline
from udgraft.training.dataset import TrainingDataset, encode_dataset
from udgraft.training.distillation import extract_soft_targets, reduce_embeddings
from udgraft.training.trainer import Trainer
from udgraft.treebank.labels import RELATION_ORDER
from udgraft.treebank.sentence import strip_subtype

FRENCH = SAMPLE_DATA / "ud/UD_French-Sample"
PARALLEL_ONLY = "Le corpus parallèle contient cette phrase unique."
SMALL_SETTINGS = build_set_options(
    distill__lstm_size=16,
    distill__embedding_size=8,
    distill__subwords=10,
    model__arc_size=16,
    model__relation_size=8,
    distill__step_factor=0.5,
    training__epochs=2,
    training__batch_subwords=2000,
)


def distill(model, data, run_directory, *options):
    arguments = ["--data", data, "--lang", "fr", "--ranks", 1, "--out", run_directory]
    return run_udgraft("distill", model, *arguments, *SMALL_SETTINGS, *options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Return a data directory whose raw French text includes the test set's sentences."""
    directory = tmp_path_factory.mktemp("data")
    shutil.copytree(FRENCH, directory / "ud" / FRENCH.name)
    texts = [
        s.get_comment("text") for p in sorted(FRENCH.glob("*.conllu")) for s in udgraft.read(p)
    ]
    files = {
        "raw/fr.txt": "\n".join(texts),
        "parallel/one.fr.txt": PARALLEL_ONLY,
        "parallel/one.en.txt": "The parallel corpus has this one sentence.",
    }
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(f"{text}\n", encoding="utf-8")
    return directory


@pytest.fixture(scope="module")
def large_model(tiny_model, tmp_path_factory):
    """Return `tiny_model` with a pipeline, and a lexicon and an inventory for two languages."""
    directory, model = tmp_path_factory.mktemp("large") / "model", load_model(tiny_model)
    words = {"fr": ["chat", "dort"], "ga": ["madra"]}
    generator = torch.Generator().manual_seed(0)
    for code, forms in words.items():
        model.encoder.add_lexicon(code, forms, torch.randn(len(forms), 32, generator=generator))
        model.inventories[code] = LabelInventory(fixed_tags={forms[0]: ["INTJ"]})
    model.encoder.splitter.language_identifier = LanguageIdentifier.train(words)
    pipeline = Pipeline.train(PipelineSettings(segmenter="rules", feats="input"))
    save_model(directory, model, [], pipeline, init=tiny_model)
    return directory


@pytest.fixture(scope="module")
def run_directory(large_model, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("distill")
    result = distill(large_model, data, directory)
    assert result.exit_code == 0, result.stderr
    assert result.stdout == f"{directory / 'model'}\n"
    return directory


def test_text_has_parallel_sentences_and_no_held_out_ones(run_directory):
    def read_texts(paths):
        return {sentence.get_comment("text") for path in paths for sentence in udgraft.read(path)}

    directory = run_directory / "work/fr"
    trained, dev = (read_texts([directory / name]) for name in ("fr.conllu", "agreement.conllu"))
    assert PARALLEL_ONLY in trained | dev
    assert dev
    assert trained.isdisjoint(dev)
    assert (trained | dev).isdisjoint(
        read_texts([*FRENCH.glob("*-test.*"), *FRENCH.glob("*-dev.*")])
    )


def test_moved_model_parses_raw_text_into_valid_ud(run_directory, tmp_path):
    model = shutil.copytree(run_directory / "model", tmp_path / "moved")
    output = tmp_path / "parsed.conllu"
    result = run_udgraft("parse", model, "-", "-o", output, stdin="L'été du chat 猫 finit.\n")
    assert result.exit_code == 0, result.stderr
    assert_valid_ud(output)
    (sentence,) = udgraft.read(output)
    assert sentence.forms[0] == "L'"
    assert all("_" not in (word.lemma, word.upos, word.deprel) for word in sentence.words)
    assert all(read_model_metadata(model).labels.values())
    assert load_pipeline(model).segmenter.language == "fr"


def test_model_retains_what_the_large_model_stores_for_the_language(run_directory, large_model):
    model = load_model(run_directory / "model")
    assert [*model.encoder.splitter.lexicons] == [*model.inventories] == ["fr"]
    assert (model.tokenize_words(["chat"]).ids >= 0).sum() == 1  # The tokenizer would spell it.
    assert udgraft.load(run_directory / "model").parse([["chat"]])[0].words[0].upos == "INTJ"
    assert load_pipeline(run_directory / "model").settings == load_pipeline(large_model).settings


def test_card_names_the_origin_and_the_large_models_treebanks(run_directory, tiny_model):
    card = (run_directory / "model/README.md").read_text(encoding="utf-8")
    assert "distilled" in card
    assert "French" in card.split("\n# ")[1].partition("\n")[0]
    assert read_model_metadata(run_directory / "model").distillation.teacher[:12] in card
    assert all(source.name in card for source in read_model_metadata(tiny_model).sources)
    assert "Agreement with the large model" in card


def test_encoder_equals_a_bidirectional_lstm_on_each_sentence_alone(run_directory):
    encoder = load_model(run_directory / "model").encoder
    network = encoder.transformer
    reference = torch.nn.LSTM(16, 16, bidirectional=True)
    for suffix, lstm in zip(("", "_reverse"), network.layers[0], strict=True):
        reference.load_state_dict({k + suffix: v for k, v in lstm.state_dict().items()}, False)
    texts = ["Le chat dort .", "猫", "Les étudiants de la ville lisent 12 livres", "Oui !"]
    sentences = [encoder.splitter.split_words(text.split()) for text in texts]

    def normalize(rows):
        return torch.nn.functional.layer_norm(rows, rows.shape[1:])

    def embed_word(form):
        ids = torch.tensor(encoder.splitter.split_words([form]).ids).long()
        rows = network.subwords(ids[ids >= 0])
        subwords = network.projection @ torch.cat([rows[0], rows.mean(0)])
        return subwords + network.features[~ids[ids < 0]].sum(0)

    expected = []
    for text in texts:
        inputs = normalize(torch.stack([*map(embed_word, text.split())]))
        expected.append((inputs.repeat(1, 2) + normalize(reference(inputs)[0])) / 2**0.5)
    actual = encoder(encoder.collate_sentences(sentences))[0]
    torch.testing.assert_close(actual, torch.cat(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("input_scale", [1, 100])
@torch.no_grad()
def test_stepped_lstm_equals_torchs(input_scale):
    torch.manual_seed(0)
    lstm, inputs = torch.nn.LSTM(12, 20), input_scale * torch.randn(30, 3, 12)
    torch.testing.assert_close(SteppedLstm(lstm)(inputs)[0], lstm(inputs)[0], atol=2e-3, rtol=0)


@pytest.mark.skipif(not supports_onednn(torch.device("cpu")), reason="int8 needs an x86 CPU")
@pytest.mark.parametrize("precision", ["auto", "int8", "fp32"])
@torch.no_grad()
def test_encoder_is_quantized_unless_fp32_is_requested(run_directory, precision):
    encoder = load_model(run_directory / "model").encoder
    sentences = udgraft.read(next(FRENCH.glob("*-dev.*")))
    batch = encoder.collate_sentences([encoder.splitter.split_words(s.forms) for s in sentences])
    expected = encoder(batch)
    optimize_for_inference(encoder, precision)
    error = (encoder(batch) - expected).norm() / expected.norm()
    assert error == 0 if precision == "fp32" else 0 < error < 0.03


def test_selected_words_are_encoded_like_their_sentences(run_directory, tmp_path):
    split_words = load_model(run_directory / "model").encoder.splitter.split_words
    path = next(FRENCH.glob("*-dev.*"))
    sources = Sources([TreebankFiles("fr", (path,), licence="")], [])
    encode_dataset(tmp_path / "data", sources, lambda forms, _: split_words(forms), None, Recipe())
    forms = np.array([form for sentence in udgraft.read(path) for form in sentence.forms])
    indices, targets = np.array([len(forms) - 1, 3, 3, 0, 25]), np.arange(25).reshape(5, 5)
    dataset = TrainingDataset(tmp_path / "data").select_words(indices, np.array([0, 2, 5]), targets)
    for actual, words in zip(
        dataset.get_subwords(np.arange(2)), np.split(indices, [2]), strict=True
    ):
        np.testing.assert_equal(actual, split_words(forms[words].tolist()))
    np.testing.assert_equal(dataset.get_targets(np.array([1])), targets[2:])


def test_reduced_embeddings_keep_the_distances_within_a_subspace():
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(40, 3, generator=generator) @ torch.randn(3, 12, generator=generator)
    reduced = reduce_embeddings(table, range(0, 40, 2), 3)
    ratios = torch.pdist(reduced) / torch.pdist(torch.nn.functional.normalize(table))
    assert ratios.std() < 1e-3
    assert reduced[::2].var(0, correction=0).mean().item() == pytest.approx(1, abs=1e-4)


def test_soft_targets_are_the_large_models_distributions(tiny_model):
    sentences = [*udgraft.read(next(FRENCH.glob("*-dev.*")))]
    results = [*Predictor(load_model(tiny_model)).parse_with_scores(sentences)]
    for result, targets in zip(results, extract_soft_targets(results), strict=True):
        assert targets.heads[:, 0].tolist() == result.arc_scores.argmax(1).tolist()
        expected = np.exp(result.arc_scores.max(1))
        np.testing.assert_allclose(targets.head_probabilities[:, 0], expected, atol=1e-3)
        for word, probabilities in zip(
            result.sentence.words, targets.relation_probabilities, strict=True
        ):
            if word.head:
                assert (
                    probabilities[RELATION_ORDER.index(strip_subtype(word.deprel))]
                    == probabilities.max()
                )


def test_stopped_run_resumes_to_the_same_model(
    run_directory, large_model, data, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_vote_on_checkpoint", lambda *arguments: (True, False))
        assert distill(large_model, data, tmp_path).exit_code != 0
    assert "3 done, 1 stopped" in run_udgraft("status", tmp_path).stdout
    result = distill(large_model, data, tmp_path)
    assert "Resuming at step 2" in result.stderr
    assert compute_max_weight_difference(tmp_path / "model", run_directory / "model") == 0


def test_model_can_be_exported_fine_tuned_and_tested(run_directory, tiny_recipe, data, tmp_path):
    exported, tuned = tmp_path / "exported", tmp_path / "tuned"
    result = run_udgraft("export", run_directory / "model", "-o", exported)
    assert result.exit_code == 0, result.stderr
    options = ["--train", next(FRENCH.glob("*-train.*")), "--init", exported, "--out", tuned]
    settings = build_set_options(training__frozen_layers=4, training__frozen_epochs=0)
    result = run_udgraft("train", "--recipe", tiny_recipe, *options, *settings)
    assert result.exit_code == 0, result.stderr
    scores = []
    for index, model in enumerate((exported, tuned / "model")):
        result = run_udgraft(
            "test", model, "--data", data, "-o", path := tmp_path / f"{index}.json"
        )
        assert result.exit_code == 0, result.stderr
        scores.append(json.loads(path.read_text())["Pooled"]["UPOS"]["f1"])
    assert scores[1] > scores[0]


def test_invalid_inputs_are_rejected_before_any_stage(run_directory, tiny_model, data, tmp_path):
    assert_input_error(distill(run_directory / "model", data, tmp_path), "cannot be a teacher")
    assert_input_error(distill(tiny_model, data, tiny_model / "run"), "inside it")
    assert_input_error(distill(tiny_model, data, tmp_path, "--lang", "br"), "no raw text")
    result = distill(tiny_model, data, tmp_path, '--set=data.withhold=["fr"]')
    assert_input_error(result, "gold trees of 'fr'")
    assert not any(tmp_path.iterdir())
