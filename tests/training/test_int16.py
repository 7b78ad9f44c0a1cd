import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from udgraft.parser.int8_product import has_avx2_only
from udgraft.training.int16 import (
    Int16Linear,
    convert_linears_to_int16,
    multiply_matrices,
)

pytestmark = pytest.mark.skipif(not has_avx2_only(), reason="needs AVX2 without AVX-512")


def create_matrix(row_count, column_count, is_transposed):
    if is_transposed:
        return torch.randn(column_count, row_count).T
    return torch.randn(row_count, column_count)


@given(st.tuples(*[st.integers(0, 70)] * 3), st.booleans(), st.booleans(), st.integers(-9, 9))
def test_product_error_is_within_the_rounding_bound(shape, transpose_left, transpose_right, power):
    torch.manual_seed(0)
    row_count, length, column_count = shape
    left = create_matrix(row_count, length, transpose_left) * 10.0**power
    right = create_matrix(length, column_count, transpose_right)
    error = multiply_matrices(left, right) - left.double() @ right.double()
    norms = left.norm(dim=1)[:, None] * right.norm(dim=0)
    assert (error.abs() <= norms * length**0.5 / 32_000).all()


@pytest.mark.parametrize("matrix", [torch.ones(7, 5000), torch.eye(20), torch.zeros(3, 4)])
def test_parallel_vectors_do_not_overflow(matrix):
    for sign in (1, -1):
        product = multiply_matrices(sign * matrix, matrix.T.contiguous())
        torch.testing.assert_close(product, sign * matrix @ matrix.T, rtol=3e-3, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_values_propagate(value):
    left, right = torch.ones(2, 40), torch.ones(40, 2)
    left[0, 5] = right[7, 0] = value
    assert multiply_matrices(left, right).isfinite().tolist() == [[False, False], [False, True]]


def test_product_is_independent_of_the_thread_count():
    left, right, thread_count = (
        torch.randn(50, 3000),
        torch.randn(3000, 900),
        torch.get_num_threads(),
    )
    products = []
    for count in (3, 1, thread_count):
        torch.set_num_threads(count)
        products.append(multiply_matrices(left, right))
        assert torch.get_num_threads() == count
    assert torch.equal(products[0], products[1])


def test_converted_model_has_the_same_gradients_and_exact_evaluation():
    torch.manual_seed(0)
    layers = nn.Linear(256, 301), nn.ELU(inplace=True), nn.Linear(301, 256, bias=False)
    reference = nn.Sequential(*layers, nn.Linear(256, 3))
    convert_linears_to_int16(model := copy.deepcopy(reference))
    assert [type(layer) is Int16Linear for layer in model] == [True, False, True, False]
    inputs = torch.randn(2, 9, 256, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(module(inputs).square().sum(), [inputs, *module.parameters()])
        for module in (model, reference)
    )
    errors = [(a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
    assert 0 < max(errors) < 1e-3
    with torch.no_grad():
        assert torch.equal(model(inputs), reference(inputs))
