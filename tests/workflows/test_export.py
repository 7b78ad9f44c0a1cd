"""`udgraft export`, and the model card."""

import json
import random
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModel, BertTokenizer, RobertaTokenizer, XLMRobertaTokenizer

import udgraft
from support import INPUTS, assert_input_error, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.parser.encoder import Encoder
from udgraft.parser.language_identification import LanguageIdentifier
from udgraft.parser.metadata import TrainingSource, load_pipeline, read_model_metadata
from udgraft.parser.model import ParserModel
from udgraft.parser.pruning import SubwordSelector, convert_to_fp16, count_subwords
from udgraft.parser.serialization import load_model, read_training_subwords, save_model

WORDS = {
    code: (SAMPLE_DATA / f"raw/{code}.txt").read_text("utf-8").split() for code in ("br", "tl")
}
IRISH_TEST = SAMPLE_DATA / "ud/UD_Irish-Sample/ga_sample-ud-test.conllu"
OLD_MODEL = INPUTS.with_name("stored") / "format-1/run/teacher/model"


def create_encoder(model_type):
    """Return a random encoder whose vocabulary has the subwords of `WORDS` and some Greek."""
    words = [*WORDS["br"], *WORDS["tl"], "Αθήνα", "猫"]
    characters = sorted({*"".join(words)})
    pieces = sorted({piece for word in words for piece in (word[:3], word[-3:])} - {*characters})
    if model_type == "bert":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokens += [prefix + piece for piece in pieces + characters for prefix in ("", "##")]
        tokenizer = BertTokenizer({token: i for i, token in enumerate(tokens)}, do_lower_case=False)
    elif model_type == "xlm-roberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁"]
        tokens += [prefix + piece for piece in pieces + characters for prefix in ("", "▁")]
        scores = random.Random(0)
        tokenizer = XLMRobertaTokenizer([(t, -scores.uniform(1, 2)) for t in [*tokens, "<mask>"]])
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel()
        special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=special_tokens)
        backend.train_from_iterator(words, trainer)
        fields = json.loads(backend.to_str())["model"]
        merges = [*map(tuple, fields["merges"])]
        tokenizer = RobertaTokenizer(fields["vocab"], merges, add_prefix_space=True)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), num_hidden_layers=1, **shape
    )
    torch.manual_seed(0)
    return Encoder(AutoModel.from_config(config), tokenizer)


def embed_words(encoder, words, language):
    subwords = encoder.splitter.split_words(words, language=language)
    return encoder.transformer.get_input_embeddings().weight[subwords.ids.tolist()].half()


def run_export(model, output, *arguments):
    result = run_udgraft("export", model, "-o", output, *arguments)
    assert result.exit_code == 0, result.stderr
    return result


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "roberta"])
def test_export_retains_the_embeddings_of_its_language(model_type, tiny_model, tmp_path):
    encoder, metadata = create_encoder(model_type), read_model_metadata(tiny_model)
    encoder.add_words(["kenavo"], torch.randn(1, 16))
    for code in ("tl", "br"):
        encoder.add_lexicon(code, ["ar", "ang"], torch.randn(2, 16))
    encoder.splitter.language_identifier = LanguageIdentifier.train(WORDS)
    ids = {code: {*count_subwords(encoder, dict.fromkeys(WORDS[code], 1))} for code in WORDS}
    source = TrainingSource(name="synthetic br.conllu", licence="", sentences=1, words=1)
    model = ParserModel(encoder, metadata.settings, metadata.labels)
    save_model(tmp_path / "model", model, [source], subword_ids=ids)
    result = run_export(tmp_path / "model", tmp_path / "out", "--subwords", len(ids["br"]))

    exported = load_model(tmp_path / "out").encoder
    words = [*WORDS["br"], "kenavo", "Ang", "猫"]
    assert torch.equal(embed_words(exported, words, "br"), embed_words(encoder, words, "br"))
    assert exported.splitter.lexicons.keys() == {"br"}
    table = exported.transformer.get_input_embeddings().weight.half()
    original_table = encoder.transformer.get_input_embeddings().weight.half()
    assert torch.equal(table[exported.special_ids], original_table[encoder.special_ids])
    if model_type == "roberta":
        assert "all subwords are retained" in result.stderr
        return
    assert len(exported.tokenizer) < len(encoder.tokenizer) / 2
    generator = random.Random(0)
    letters = sorted({*"".join(WORDS["tl"]), *"Αθήνα"})
    unseen = ["".join(generator.choices(letters, k=6)) for _ in range(300)] + WORDS["tl"]
    assert exported.tokenizer.unk_token_id not in exported.splitter.split_words(unseen).ids


def test_unseen_subwords_are_selected_by_their_embeddings():
    encoder = create_encoder("bert")
    cluster = range(200, 500, 3)
    encoder.transformer.get_input_embeddings().weight.data[cluster, 0] += 1
    selector, counts = SubwordSelector(encoder), dict.fromkeys(cluster[:50], 1)
    assert selector.select_ids([counts], 100) - selector.select_ids([counts], 0) == {*cluster}


def test_fp16_conversion_skips_tensors_that_would_overflow():
    weights = {"small": torch.ones(2), "large": torch.tensor([1e6]), "ids": torch.arange(2)}
    dtypes = [tensor.dtype for tensor in convert_to_fp16(weights).values()]
    assert dtypes == [torch.float16, torch.float32, torch.int64]


def test_export_keeps_unknown_contents_and_can_be_trained(tiny_model, tiny_recipe, tmp_path):
    model, output = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "out"
    assert run_udgraft("pipeline", model, "--lang=fr").exit_code == 0
    (model / "notes").mkdir()
    (model / "notes/extra.json").write_text("{}")
    for path in (model / "udgraft.json", model / "encoder/config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"extra_field": 7}))
    run_export(model, output, "--langs", "Irish", "--data", SAMPLE_DATA)

    assert (output / "notes/extra.json").exists()
    assert load_pipeline(output).segmenter.language == "fr"
    for path in (output / "udgraft.json", output / "encoder/config.json"):
        assert json.loads(path.read_text())["extra_field"] == 7
    for path in (output / "heads.safetensors", output / "encoder/model.safetensors"):
        assert {tensor.dtype for tensor in load_file(path).values()} == {torch.float16}
    for path in filter(lambda path: path.is_file(), output.rglob("*")):
        assert str(tiny_recipe.parent).encode() not in path.read_bytes(), path

    card = ModelCard.load(output / "README.md").data
    assert (card.language, card.license, card.library_name) == (["ga"], "cc0-1.0", "udgraft")
    parsed = udgraft.load(output, lang="ga").parse(udgraft.read(IRISH_TEST))
    (las,) = (result for result in card.eval_results if result.metric_name == "LAS")
    assert las.dataset_name.startswith(IRISH_TEST.name)
    assert las.metric_value == round(udgraft.score(IRISH_TEST, parsed)["LAS"].f1, 2)

    options = ["--recipe", tiny_recipe, "--train", IRISH_TEST, "--out", tmp_path / "run"]
    assert run_udgraft("train", "--init", output, *options).exit_code == 0
    trained = tmp_path / "run/model"
    assert read_training_subwords(trained)["ga"] >= read_training_subwords(output)["ga"]
    result = run_udgraft("export", trained, "--test", IRISH_TEST, "-o", tmp_path / "again")
    assert_input_error(result, "the model trained on")


def test_a_model_without_recorded_subwords_keeps_all_unless_it_gets_text(tmp_path):
    assert "all subwords are retained" in run_export(OLD_MODEL, tmp_path / "out").stderr
    options = ["--langs", "yo", "--raw", SAMPLE_DATA / "raw/yo.txt"]
    assert "are retained" not in run_export(OLD_MODEL, tmp_path / "out", *options).stderr


def test_invalid_exports_write_nothing(tiny_model, tmp_path):
    result = run_udgraft("export", tiny_model, "--langs", "mt", "-o", tmp_path / "out")
    assert_input_error(result, "no text of Maltese")
    assert not [*tmp_path.iterdir()]
    assert_input_error(run_udgraft("export", tiny_model, "-o", tiny_model), "model directory")
    (tmp_path / "notes.txt").write_text("notes")
    assert_input_error(run_udgraft("export", tiny_model, "-o", tmp_path), "--overwrite")


def test_card_has_dev_scores_and_escapes_names(tiny_model, tmp_path):
    card = ModelCard.load(tiny_model / "README.md")
    assert card.data.language == ["en", "fr", "ga", "id"]
    assert "dev sets" in card.data.eval_results[0].dataset_name
    source = TrainingSource(name="<b>a|b.conllu", licence="CC BY-NC-SA 4.0", sentences=1, words=1)
    other = TrainingSource(name="b.conllu", licence="not stated", sentences=1, words=1)
    save_model(tmp_path / "model", load_model(tiny_model), [source, other])
    card = ModelCard.load(tmp_path / "model/README.md")
    assert card.data.license == ["cc-by-nc-sa-4.0", "other"]
    assert r"| \<b\>a\|b.conllu |" in card.text
