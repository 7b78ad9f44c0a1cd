import copy

import numpy as np
import pytest
import torch

from udgraft.parser.serialization import load_model
from udgraft.training.optimizer import GradientReducer


class FakeAllreduce:
    """Simulates two identical ranks: reads a tensor at the call, and doubles it at the wait."""

    def __init__(self):
        self.byte_counts = []

    def __call__(self, gradients):
        self.byte_counts.append(gradients.nbytes)
        total = 2 * gradients
        return lambda: gradients.copy_(total)


@pytest.fixture
def encoder(tiny_model, monkeypatch):
    monkeypatch.setattr("udgraft.training.optimizer.BUCKET_SIZE", 3000)
    encoder = load_model(tiny_model).encoder.train()
    encoder.set_dropout(0, input_mask_probability=0.5)
    return encoder


def run_backward(encoder, text):
    torch.manual_seed(0)
    sentence = encoder.splitter.split_words(text.split())
    encoder.embed_words([sentence])[..., 0].sum().backward()
    return sentence.ids


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_all_gradients_are_summed_but_unused_embedding_rows_are_not_sent(encoder, dtype):
    reference, allreduce = copy.deepcopy(encoder), FakeAllreduce()
    reducer = GradientReducer(allreduce, encoder)
    reducer.reset_gradients(parameters := [*encoder.parameters()])
    ids = [run_backward(model, text) for text in ("a cab", "b") for model in (reference, encoder)]
    encoder.precision = dtype
    reducer.finish_reduction(reducer.collate_embedding_rows(np.concatenate(ids)))

    for actual, local in zip(parameters, reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, 2 * local.grad.to(dtype).float())
    table = encoder.transformer.get_input_embeddings().weight
    row_count = len(["a", "b", "c", "##a", "##b", "[CLS]", "[SEP]", "[MASK]", "[PAD]"])
    dense_count = sum(parameter.numel() for parameter in parameters) - table.numel()
    assert sum(allreduce.byte_counts[:-1]) == dtype.itemsize * dense_count
    assert allreduce.byte_counts[-1] == dtype.itemsize * row_count * encoder.hidden_size


@pytest.mark.parametrize("has_unused_weight", [False, True])
def test_complete_buckets_are_sent_during_the_last_backward_pass(encoder, has_unused_weight):
    reference, allreduce = copy.deepcopy(encoder), FakeAllreduce()
    reducer, unused = GradientReducer(allreduce, encoder), [torch.nn.Parameter(torch.ones(3))]
    for text in ("b", "a cab"):  # The second step must not include the first step's gradients.
        reference.zero_grad()
        allreduce.byte_counts.clear()
        reducer.reset_gradients([*encoder.parameters(), *unused[:has_unused_weight]])
        ids = [run_backward(model, "c") for model in (reference, encoder)]
        with reducer.overlap_reduction():
            ids += [run_backward(model, text) for model in (reference, encoder)]
        overlapped_count = len(allreduce.byte_counts)
        reducer.finish_reduction(reducer.collate_embedding_rows(np.concatenate(ids)))

        assert len(allreduce.byte_counts) > 3
        assert overlapped_count == (0 if has_unused_weight else len(allreduce.byte_counts) - 1)
        for actual, local in zip(encoder.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(actual.grad, 2 * local.grad)
