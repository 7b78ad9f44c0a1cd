"""mBERT and XLM-R on edge cases of their tokenizers. These tests use the Hub."""

import pytest
from transformers import AutoConfig, AutoModel, AutoTokenizer

from support import INPUTS, assert_valid_ud, build_set_options, run_udgraft
from udgraft.parser.serialization import load_model
from udgraft.parser.tokenization import SubwordSplitter

ENCODERS = ["google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base"]
EDGE_CASES = [INPUTS / f"{n}.conllu" for n in ("zero_subwords", "over_512_subwords", "giant_token")]


@pytest.mark.parametrize("name", ENCODERS)
def test_edge_case_words_train_and_parse(name, tiny_recipe, tmp_path):
    # The real tokenizer and architecture, but small and random, so no weights are downloaded.
    shape = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 2}
    AutoModel.from_config(AutoConfig.from_pretrained(name, **shape)).save_pretrained(tmp_path / "e")
    AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path / "e")
    options = build_set_options(model__encoder=tmp_path / "e", training__freeze_embeddings="true")
    run = tmp_path / "run"
    result = run_udgraft(
        "train", "--recipe", tiny_recipe, "--train", *EDGE_CASES, *options, "--out", run
    )
    assert result.exit_code == 0, result.stderr

    concatenated = b"".join(
        path.read_bytes().replace(b"# sent_id = ", f"# sent_id = {path.stem}".encode())
        for path in EDGE_CASES
    )
    parsed = tmp_path / "parsed.conllu"
    assert run_udgraft("parse", run / "model", "-", "-o", parsed, stdin=concatenated).exit_code == 0
    assert_valid_ud(parsed)
    assert parsed.read_bytes().count(b"\n") == concatenated.count(b"\n")
    assert load_model(run / "model").encoder.window_size == 510


def test_thai_words_are_tokenized_without_a_prefix_space():
    tokenizer, words = AutoTokenizer.from_pretrained(ENCODERS[1]), ["ศาสนา", "พุทธ", "ลึก"]
    ids, starts, _ = SubwordSplitter(tokenizer, {}).split_words([*words, "Siam"])
    assert tokenizer.convert_ids_to_tokens(ids) == tokenizer.tokenize("".join(words) + " Siam")[1:]
    assert starts.tolist() == [0, 1, 2, 3]
