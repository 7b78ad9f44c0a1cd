"""Each encoder architecture either works or is rejected from its config alone."""

import logging
import shutil

import pytest
import sentencepiece
import transformers
from huggingface_hub.utils import are_progress_bars_disabled

from udgraft.data.directory import SAMPLE_DATA
from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.errors import InputError
from udgraft.io.files import write_json
from udgraft.parser.encoder import Encoder
from udgraft.parser.encoder_loading import check_encoder
from udgraft.runs.loader import load_recipe
from udgraft.training.masked_lm_task import adapt_encoder

SHAPE = {"vocab_size": 500, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_random_model(directory, model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, intermediate_size=16, **SHAPE | settings)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(directory)


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("mt5", [], "'mt5' is an encoder-decoder"),
        ("canine", [], "'canine' is no subword encoder"),
        ("gpt2", [], "cannot be adapted .set adapt.subwords=0"),
        ("albert", ["training.frozen_layers=1"], "training.frozen_layers is 1"),
        ("bert", ["training.frozen_layers=3"], "training.frozen_layers is 3"),
        ("bert", ["model.layers=3"], "model.layers is 3"),
    ],
)
def test_unusable_encoder_is_rejected(tiny_recipe, tmp_path, model_type, overrides, message):
    shape = {key: SHAPE[key] for key in SHAPE if key != "vocab_size"}
    transformers.AutoConfig.for_model(model_type, **shape).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        check_encoder(tmp_path, load_recipe(str(tiny_recipe), overrides), will_adapt=True)


def test_rembert_adapts_with_untied_output_embeddings(tiny_recipe, tmp_path):
    source = shutil.copytree(tiny_recipe.with_name("encoder"), tmp_path / "source")
    save_random_model(source, "rembert", input_embedding_size=8, output_embedding_size=24)
    write_json(tmp_path / "text.json", {"sentences": [["Ar", "mor", "glas"]] * 60, "glosses": {}})
    recipe = load_recipe(str(tiny_recipe), ["adapt.subwords=300", "adapt.batch_subwords=60"])
    results = adapt_encoder(recipe, source, [tmp_path / "text.json"], tmp_path, SINGLE_PROCESS)
    assert results["last_loss"] < results["first_loss"]
    assert Encoder.load(tmp_path / "encoder").splitter.whole_words.keys() == {"Ar", "mor", "glas"}


def test_encoder_with_only_a_sentencepiece_model_loads(tmp_path):
    save_random_model(tmp_path, "deberta-v2")
    special_tokens = {"pad_piece": "[PAD]", "unk_piece": "[UNK]", "bos_piece": "[CLS]"}
    sentencepiece.SentencePieceTrainer.train(
        input=str(SAMPLE_DATA / "raw/br.txt"),
        model_prefix=str(tmp_path / "spm"),
        vocab_size=100,
        minloglevel=2,
        **special_tokens | {"eos_piece": "[SEP]", "pad_id": 3},
    )
    encoder = Encoder.load(tmp_path)
    sentence = encoder.splitter.split_words(["Ar", "mor"])
    assert encoder.tokenizer.unk_token_id not in sentence.ids
    assert encoder.embed_words([sentence]).shape == (2, 2, 16)


def test_loading_and_saving_are_silent_and_preserve_logging_settings(
    tiny_recipe, tmp_path, capfd, caplog
):
    caplog.set_level(logging.INFO, "transformers")
    transformers.logging.enable_progress_bar()
    Encoder.load(tiny_recipe.with_name("encoder")).save(tmp_path)
    assert capfd.readouterr().err == ""
    assert transformers.logging.get_verbosity() == logging.INFO
    assert transformers.logging.is_progress_bar_enabled()
    assert not are_progress_bars_disabled()
