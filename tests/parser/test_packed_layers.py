import copy

import pytest
import torch

from udgraft.parser.serialization import load_model

TEXTS = ("a cab", "b", "the long sentence needs two windows " * 3, "a cab", "not cached")


@pytest.fixture
def encoder(tiny_model):
    encoder = load_model(tiny_model).encoder
    encoder.set_dropout(0, input_mask_probability=0)
    return encoder


def split_texts(encoder):
    return [encoder.splitter.split_words(text.split()) for text in TEXTS]


@pytest.mark.parametrize("frozen_count", [0, 2, 3])
@pytest.mark.parametrize("is_training", [False, True])
def test_outputs_and_gradients_equal_those_of_transformers(encoder, frozen_count, is_training):
    encoder.freeze_parameters(frozen_count, freeze_embeddings=False)
    batch = encoder.collate_sentences(sentences := split_texts(encoder), include_cls=True)
    windows = batch.windows
    layers = encoder.transformer(windows.input_ids, output_hidden_states=True, **windows.options)
    expected = torch.cat(layers.hidden_states[1:])[:, batch.output_indices]
    with encoder.train(is_training).cache_frozen_layers(sentences[:-1]):
        actual = encoder(batch)
    torch.testing.assert_close(actual, expected)
    if parameters := [p for p in encoder.parameters() if p.requires_grad]:
        weights = torch.randn_like(actual)
        gradients = (
            torch.autograd.grad((x * weights).mean(), parameters) for x in (actual, expected)
        )
        torch.testing.assert_close(*gradients)


def test_frozen_layers_run_only_for_uncached_windows(encoder, monkeypatch):
    encoder.freeze_parameters(2, freeze_embeddings=True)
    sentences, calls = split_texts(encoder), []
    encoder.transformer.encoder.layer[1].register_forward_hook(lambda *_: calls.append(None))

    def count_calls(sentence):
        calls.clear()
        encoder.embed_words([sentence])
        return len(calls)

    with encoder.cache_frozen_layers(sentences[:1]):
        with encoder.cache_frozen_layers(sentences[1:2]):
            monkeypatch.setattr("udgraft.parser.packed_layers.MAX_CACHE_BYTES", 1)
        with encoder.cache_frozen_layers(sentences):
            assert [*map(count_calls, sentences)] == [0, 0, 1, 0, 1]
    assert count_calls(sentences[0]) == 1


def test_masked_windows_are_not_read_from_the_cache(encoder):
    encoder.freeze_parameters(2, freeze_embeddings=True)
    encoder.train().set_dropout(0, input_mask_probability=0.3)
    sentences, reference, outputs = split_texts(encoder), copy.deepcopy(encoder), []
    with encoder.cache_frozen_layers(sentences):
        for module in (encoder, reference):
            torch.manual_seed(0)
            outputs.append(module.embed_words(sentences))
    torch.testing.assert_close(*outputs)
