import shutil

import pytest

from stored.fixtures import FORMAT_1, MODEL
from support import assert_input_error, make_sentence, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.parser.metadata import (
    TrainingSource,
    compute_encoder_checksum,
    compute_network_checksum,
    describe_training_overlap,
    get_trained_languages,
    hash_sentence,
    read_model_metadata,
)
from udgraft.parser.serialization import load_model, save_model
from udgraft.treebank.conllu import read_conllu, write_conllu

IRISH_TEST = SAMPLE_DATA / "ud/UD_Irish-Sample/ga_sample-ud-test.conllu"
FORMAT_1_CHECKSUM = "6c497b3936feeac784c1c3665d10676c416c32152b1f1edf59f4e1d5cf4d22ff"


@pytest.fixture
def train_model(tiny_recipe, tmp_path):
    def run_training(name, *options):
        options = ["--recipe", tiny_recipe, "--set=training.epochs=1", *options]
        result = run_udgraft("train", *options, "--out", tmp_path / name)
        assert result.exit_code == 0, result.stderr
        return tmp_path / name / "model"

    return run_training


def test_trained_test_set_is_not_scored_after_renaming_and_init(train_model, tmp_path):
    leaked = train_model("leaked", "--train", shutil.copy(IRISH_TEST, tmp_path / "mine.conllu"))
    model = train_model("continued", "--init", leaked, "--train", FORMAT_1 / "story.conllu")
    result = run_udgraft("test", model, "--data", SAMPLE_DATA, "--langs=ga,fr")
    assert "Irish-Sample is not scored: the model trained on" in result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == [
        "French-Sample",
        "Pooled",
    ]
    result = run_udgraft("test", model, "--data", SAMPLE_DATA, "--langs=ga")
    assert_input_error(result, "trained on", IRISH_TEST.name)


@pytest.mark.parametrize(
    ("trained_count", "is_in_train_split", "expected"),
    [(9, False, False), (10, False, True), (30, True, False), (60, True, True)],
)
def test_incidental_duplicates_are_not_overlap(
    trained_count, is_in_train_split, expected, tmp_path
):
    sentences = [make_sentence(f"a b c d {index}") for index in range(100)]
    short_sentences = [make_sentence(f"a {index}") for index in range(100)]
    test_path, trained = tmp_path / "xx-ud-test.conllu", sentences[:trained_count] + short_sentences
    write_conllu(test_path, sentences + short_sentences)
    write_conllu(tmp_path / "xx-ud-train.conllu", trained if is_in_train_split else [])
    hashes = [*map(hash_sentence, trained)]
    save_model(tmp_path / "model", load_model(FORMAT_1 / MODEL), [], sentence_hashes=hashes)
    assert bool(describe_training_overlap(tmp_path / "model", [test_path])) is expected


def test_source_file_names_identify_languages_and_test_sets(tmp_path):
    sizes = {"licence": "", "sentences": 5, "words": 50}
    sources = [
        TrainingSource(name="gle_mine-ud-train.conllu", language="gle", **sizes),
        TrainingSource(name="cym_mine-ud-train.conllu", **sizes),
        TrainingSource(name="br_mine-ud-train.conllu", synthetic_sentences=5, **sizes),
        TrainingSource(name=f"{IRISH_TEST.name}.gz", **sizes),
    ]
    save_model(tmp_path / "model", load_model(FORMAT_1 / MODEL), sources)
    assert get_trained_languages(read_model_metadata(tmp_path / "model")).keys() == {"ga", "cy"}
    assert describe_training_overlap(tmp_path / "model", [IRISH_TEST])


def test_model_card_counts_synthetic_sentences_in_train_files(train_model):
    path = FORMAT_1 / "run/br.conllu"
    card = (train_model("run", "--train", path) / "README.md").read_text("utf-8")
    assert f"model-labelled: {len([*read_conllu(path)])} of the sentences" in card


def test_attached_pipeline_is_required_and_keeps_network_checksum(tmp_path):
    model = shutil.copytree(FORMAT_1 / MODEL, tmp_path / "model")
    assert compute_network_checksum(model) == FORMAT_1_CHECKSUM
    assert run_udgraft("pipeline", model, "--lang=fr").exit_code == 0
    assert compute_network_checksum(model) == FORMAT_1_CHECKSUM
    shutil.rmtree(model / "pipeline")
    assert_input_error(
        run_udgraft("parse", model, FORMAT_1 / "story.txt"), "incomplete", "pipeline"
    )


def test_encoder_checksum_depends_on_contents_only(tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--encoder"
    shutil.copytree(FORMAT_1 / MODEL / "encoder", repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    directory = shutil.copytree(FORMAT_1 / MODEL / "encoder", tmp_path / "copy")
    (directory / "README.md").write_text("not read by transformers")
    checksums = {compute_encoder_checksum(name) for name in ("owner/encoder", directory)}
    assert len(checksums) == 1
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (directory / name).write_bytes((directory / name).read_bytes() + b" ")
        checksums.add(compute_encoder_checksum(directory))
    assert len(checksums) == 4
    assert compute_encoder_checksum("owner/absent") is None
