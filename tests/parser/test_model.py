import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from support import make_sentence
from udgraft.parser.batching import split_into_batches
from udgraft.parser.encoder import select_windows
from udgraft.parser.heads import LayerAttention, RelationScorer, Tagger
from udgraft.parser.predictor import Predictor, score_relations
from udgraft.parser.serialization import load_model
from udgraft.treebank.labels import RELATION_ORDER


@pytest.fixture
def model(tiny_model):
    with torch.no_grad():
        yield load_model(tiny_model)


def tokenize_texts(model, *texts):
    return [model.tokenize_words(text.split()) for text in texts]


def score_texts(model, *texts):
    return model(model.collate_sentences(tokenize_texts(model, *texts)))


@given(st.integers(1, 300), st.integers(2, 40))
def test_each_position_uses_its_most_central_window(length, window_size):
    positions = np.arange(length)
    starts, window_indices = select_windows(length, positions, window_size)
    offsets = positions - starts[window_indices]
    assert ((offsets >= 0) & (offsets < window_size)).all()
    distances = abs(positions[:, None] - starts - (window_size - 1) / 2)
    assert (distances[positions, window_indices] == distances.min(axis=1)).all()


@given(st.lists(st.integers(1, 50), max_size=40), st.integers(1, 100))
def test_batches_preserve_order_and_respect_the_size_limit(lengths, max_subwords):
    lengths, order = np.array(lengths, int), np.arange(len(lengths))
    batches = split_into_batches(order, lengths, max_subwords)
    assert [index for batch in batches for index in batch] == order.tolist()
    assert all(len(b) == 1 or len(b) * lengths[b].max() <= max_subwords for b in batches)


def test_word_embeddings_equal_the_hidden_states_at_first_subwords(model, tiny_model):
    inputs = model.encoder.tokenizer(["Les", "chats", "d'ici"], is_split_into_words=True)
    first_indices = [inputs.word_ids().index(word) for word in range(3)]
    reference = transformers.AutoModel.from_pretrained(tiny_model / "encoder")
    output = reference(torch.tensor([inputs.input_ids]), output_hidden_states=True)
    expected = torch.stack(output.hidden_states[1:])[:, 0, first_indices]
    actual = model.encoder.embed_words(tokenize_texts(model, "Les chats d’ici"))
    torch.testing.assert_close(actual, expected)


def test_scores_are_independent_of_the_batch(model):
    single = score_texts(model, "Otters swim .")
    batched = score_texts(model, "longer than a window " * 9, "Otters swim .")
    torch.testing.assert_close(batched.arc_scores[-3:, :4], single.arc_scores)
    torch.testing.assert_close(batched.tag_logits["upos"][-3:], single.tag_logits["upos"])
    torch.testing.assert_close(single.arc_scores.exp().sum(1), torch.ones(3))


def test_extending_labels_preserves_existing_scores(model):
    rare = [f"\t{index}" for index in range(Tagger.COMMON_LABEL_COUNT)]
    extended = model.extend_labels({key: old + rare for key, old in model.labels.items()}, None)
    before, after = (score_texts(m.eval(), "Otters swim .") for m in (model, extended))
    torch.testing.assert_close(after.arc_scores, before.arc_scores)
    for column, logits in before.tag_logits.items():
        assert after.tag_logits[column].shape[1] == logits.shape[1] + len(rare)
        torch.testing.assert_close(after.tag_logits[column][:, : logits.shape[1]], logits)


def test_layer_dropout_renormalizes_weights_in_training_only():
    torch.manual_seed(0)
    attention, layers = LayerAttention(4), torch.eye(4)[:, None]
    attention.dropout = 0.3
    weights = torch.cat([attention(layers) for _ in range(300)])
    assert (weights == 0).float().mean().item() == pytest.approx(0.3, abs=0.05)
    torch.testing.assert_close(weights.sum(1), torch.ones(300))
    assert attention.eval()(layers).tolist() == [[0.25] * 4]


def test_input_masking_skips_special_tokens_and_inference(model):
    encoder, tokens = model.encoder, []
    encoder.transformer.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: tokens.append(encoder.tokenizer.convert_ids_to_tokens(inputs[0][0, :4]))
    )
    encoder.set_dropout(0, input_mask_probability=0.9999)
    for is_training in (True, False):
        encoder.train(is_training).embed_words(tokenize_texts(model, "a b"))
    assert tokens == [["[CLS]", "[MASK]", "[MASK]", "[SEP]"], ["[CLS]", "a", "b", "[SEP]"]]


def test_batched_relation_labels_match_the_parse_and_follow_each_bias(model):
    sentences = [*map(make_sentence, ["Il dort .", "Oui", "Les chats mangent bien ."])]
    predictor = Predictor(model)
    predictor.chunk_word_count = 4
    results = [*predictor.parse_with_scores(sentences)]
    heads = np.concatenate([result.heads for result in results])
    biases = np.zeros((len(heads), len(RELATION_ORDER)), np.float32)
    biases[:3, RELATION_ORDER.index("obj")] = 100
    scores = score_relations(results, heads).add_biases(biases)
    labels, probabilities = results[0].labeller.select_labels(scores, heads)
    assert labels == ["obj"] * 3 + results[1].relations.labels + results[2].relations.labels
    expected = np.concatenate([result.relations.probabilities for result in results[1:]])
    assert probabilities[3:] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("is_training", [False, True])
def test_relation_scores_are_bilinear_in_either_order_of_contraction(is_training):
    scorer, (dependents, heads) = RelationScorer(4, 8, 3).train(is_training), torch.randn(2, 5, 9)
    expected = torch.einsum("wi,lij,wj->wl", dependents, scorer.weight.data.normal_(), heads)
    torch.testing.assert_close(
        scorer(dependents, heads, torch.float32), expected, atol=1e-4, rtol=0
    )


def test_sentences_are_tokenized_together_as_their_words_are_separately(model):
    splitter, sentences = model.encoder.splitter, [["Le", "chat", "zzyzx"], [], ["dort", "."]]
    for forms, subwords in zip(
        sentences, splitter.split_sentences(sentences, None, [""] * 3), strict=True
    ):
        actual = [ids.tolist() for ids in np.split(subwords.ids, subwords.word_starts)[1:]]
        assert actual == [splitter.split_words([form]).ids.tolist() for form in forms]
