import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from support import run_udgraft
from udgraft.data.directory import SAMPLE_DATA

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Thread contention outweighs parallelism on models this small.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("PYTHONUNBUFFERED", None)  # Closed-pipe errors depend on output buffering.
sys.modules.setdefault("triton", None)  # The CLI, which runs in this process, does the same.
# Tests of int8 and of bitwise-equal results require a CPU.
if not os.environ.get("UDGRAFT_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

TINY_RECIPE = """
model = {{ encoder = '{encoder}', arc_size = 16, relation_size = 8, distance_bias = true }}
training = {{ epochs = 2, batch_subwords = 600, head_rate = 1e-2, encoder_rate = 1e-3 }}
machine = {{ precision = "fp32" }}
augment = {{ sentences = 20 }}
student = {{ start = "teacher", training = {{ epochs = 1, frozen_epochs = 0 }} }}
"""


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr("udgraft.io.locking.LEASE_SECONDS", 1.0)


@pytest.fixture(scope="session")
def real_data():
    """Return the data directory in UDGRAFT_TEST_DATA, or skip the test if it is not set."""
    directory = os.environ.get("UDGRAFT_TEST_DATA")
    if not directory:
        pytest.skip("UDGRAFT_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory):
    """Return the path of a recipe for a random 3-layer, 64-position, character-level BERT."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    directory = tmp_path_factory.mktemp("tiny")
    characters = sorted({c for path in SAMPLE_DATA.rglob("*.*") for c in path.read_text("utf-8")})
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *characters,
        *(f"##{c}" for c in characters),
    ]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(directory / "encoder")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = BertConfig(
        vocab_size=len(tokens), num_hidden_layers=3, max_position_embeddings=64, **shape
    )
    BertModel(config).save_pretrained(directory / "encoder")
    path = directory / "tiny.toml"
    path.write_text(TINY_RECIPE.format(encoder=directory / "encoder"))
    return path


@pytest.fixture(scope="session")
def tiny_model(tiny_recipe, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    result = run_udgraft(
        "train", "--recipe", tiny_recipe, "--data", SAMPLE_DATA, "--out", run_directory
    )
    assert result.exit_code == 0, result.stderr
    return run_directory / "model"
