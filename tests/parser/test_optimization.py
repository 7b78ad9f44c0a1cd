import copy

import numpy as np
import pytest
import torch
from torch import nn

from udgraft.parser import int8_product, optimization

pytestmark = pytest.mark.skipif(
    not optimization.supports_onednn(torch.device("cpu")), reason="needs an x86 CPU"
)


@pytest.fixture
def model():
    torch.manual_seed(0)
    with torch.no_grad():
        yield nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32, bias=False))


def compute_relative_error(model, original, inputs):
    return ((model(inputs) - original(inputs)).norm() / original(inputs).norm()).item()


def test_fp32_linear_matches_torch_linear(model):
    original, inputs = copy.deepcopy(model), torch.randn(2, 7, 64)
    optimization.convert_linears_to_fp32(model)
    assert not [module for module in model.modules() if isinstance(module, nn.Linear)]
    torch.testing.assert_close(model(inputs), original(inputs))


def test_int8_error_is_small_and_independent_of_the_batch(model):
    original, inputs = copy.deepcopy(model), torch.randn(1, 50, 64)
    optimization.convert_linears_to_int8(model, lambda: model(inputs))
    assert 0 < compute_relative_error(model, original, inputs) < 0.03
    larger_batch = torch.cat([inputs[:, :3], 1000 * inputs, 0 * inputs], dim=1)
    assert model(larger_batch).isfinite().all()
    torch.testing.assert_close(model(larger_batch)[:, :3], model(inputs[:, :3]))


@pytest.mark.skipif(not int8_product.has_avx2_only(), reason="needs AVX2 without AVX-512")
@pytest.mark.parametrize("row_count", [1, 64, 150])
def test_avx2_product_is_exact_for_the_largest_inputs_and_weights(row_count):
    torch.manual_seed(row_count)
    weight = torch.randn(32, 48)
    weight[0], weight[1], weight[2, 7] = 1, -1, 1000
    quantized = (weight / int8_product.compute_weight_scales(weight)[:, None]).round()
    rows = torch.randint(256, (row_count, 48))
    rows[0] = 255
    tiles = int8_product.pack_weights(quantized.to(torch.int8))
    actual = int8_product.multiply_quantized(rows.byte().numpy(), tiles, np.ones(32, np.float32))
    assert actual.tolist() == (rows @ quantized.long().T).tolist()


def test_int8_result_is_independent_of_the_thread_count(model, monkeypatch):
    inputs, outputs = torch.randn(70, 64).sign(), []
    optimization.convert_linears_to_int8(model, lambda: model(inputs))
    for thread_count in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=thread_count: count)
        outputs.append(model[0](inputs))
    torch.testing.assert_close(*outputs)


def test_calibration_reduces_the_error_of_an_outlier_channel(model):
    outlier_free_inputs, inputs = torch.randn(200, 64), torch.randn(200, 64)
    inputs[:, 5] *= 100
    model[0].weight[:, 5] /= 100
    original, miscalibrated = copy.deepcopy(model), copy.deepcopy(model)
    optimization.convert_linears_to_int8(model, lambda: model(inputs[:100]))
    optimization.convert_linears_to_int8(miscalibrated, lambda: miscalibrated(outlier_free_inputs))
    assert (
        compute_relative_error(model, original, inputs[100:])
        < compute_relative_error(miscalibrated, original, inputs[100:]) / 3
    )


@pytest.mark.parametrize("offset", [-8, 0, 8])
def test_int8_error_is_small_on_inputs_with_an_offset(model, offset):
    original, inputs = copy.deepcopy(model), torch.randn(50, 64) + offset
    optimization.convert_linears_to_int8(model, lambda: model(torch.randn(50, 64)))
    assert compute_relative_error(model, original, inputs) < 0.04
