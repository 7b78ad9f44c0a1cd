import copy

import numpy as np
import pytest
import torch
import transformers

from udgraft.parser.collation import PACKABLE_MODEL_TYPES, collate_windows, enable_packing

SHAPE = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def emulate_flash_attention(query, key, value, boundaries, _, max_length, *_unused, **options):
    lengths = boundaries.diff().tolist()
    assert 0 < min(lengths) <= max(lengths) <= max_length
    windows = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (query, key, value)), strict=True)
    outputs = [(q @ k.mT * options["scale"]).softmax(-1) @ v for q, k, v in windows]
    return [torch.cat(outputs, 1).transpose(0, 1)]


@pytest.mark.parametrize(
    ("model_type", "flash_kernel"),
    [
        *((model_type, None) for model_type in [*sorted(PACKABLE_MODEL_TYPES), "electra"]),
        ("bert", emulate_flash_attention),
        ("bert", lambda query, *_arguments, **_options: [query]),  # Wrong, so it must be unused.
    ],
)
def test_batched_outputs_and_gradients_equal_those_of_single_windows(
    model_type, flash_kernel, monkeypatch
):
    monkeypatch.setattr("udgraft.parser.collation._flash_attention_support", support := {})
    if flash_kernel:
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_kernel)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, intermediate_size=32, **SHAPE)
    reference = transformers.AutoModel.from_config(config).eval()
    batched = copy.deepcopy(reference)
    enable_packing(batched)
    generator = np.random.default_rng(0)
    windows = [generator.integers(3, 50, length) for length in (5, 1, 300, 9, 300)]

    batch = collate_windows(windows, batched, config.pad_token_id)
    assert batch.input_ids.numel() == (624 if model_type in PACKABLE_MODEL_TYPES else 1500)
    output = batched(batch.input_ids, **batch.options)[0].flatten(0, 1)
    spans = zip(batch.offsets, map(len, windows), strict=True)
    actual = torch.cat([output[offset : offset + length] for offset, length in spans])
    expected = torch.cat([reference(torch.from_numpy(window)[None])[0][0] for window in windows])
    torch.testing.assert_close(actual, expected)
    assert any(support.values()) == (flash_kernel is emulate_flash_attention)

    weights = torch.randn_like(actual)
    gradients = [
        torch.autograd.grad((states * weights).mean(), model.get_input_embeddings().weight)
        for states, model in ((actual, batched), (expected, reference))
    ]
    torch.testing.assert_close(*gradients)
