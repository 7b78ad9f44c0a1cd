from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

from em.corpora import make_random_corpus
from support import make_sentence
from trees.oracles import compute_reference_log_partition, enumerate_marginals
from udgraft.em.corpus import MAX_SENTENCE_LENGTH, read_corpus
from udgraft.em.fit import fit
from udgraft.errors import InputError
from udgraft.runs.recipe import EmSettings


def fit_model(sentences, seed=1, guides=None, **settings):
    return fit(sentences, EmSettings(**{"held_out": 0} | settings), seed=seed, guides=guides)


def iterate_arcs(forms):
    """Yield each arc's matrix index, conditioning context and dependent form."""
    for dependent, form in enumerate(forms, 1):
        for head, head_form in enumerate([None, *forms]):
            if head != dependent:
                yield (dependent - 1, head), (head_form, head < dependent), form


def run_reference_m_step(sentences, marginals, smoothing):
    """Return each sentence's arc log-probabilities, estimated with dictionaries."""
    frequencies = Counter(form for sentence in sentences for form in sentence.forms)
    counts, totals = Counter(), Counter()
    for sentence, expected in zip(sentences, marginals, strict=True):
        for cell, context, form in iterate_arcs(sentence.forms):
            counts[context, form] += expected[cell]
            totals[context] += expected[cell]
    tables = [np.zeros(expected.shape) for expected in marginals]
    for sentence, table in zip(sentences, tables, strict=True):
        for cell, context, form in iterate_arcs(sentence.forms):
            unigram = (frequencies[form] + 1) / (frequencies.total() + len(frequencies) + 1)
            if mass := counts[context, form] + smoothing * unigram:
                table[cell] = mass / (totals[context] + smoothing)
    with np.errstate(divide="ignore"):
        return [np.log(table) for table in tables]


@pytest.mark.parametrize("smoothing", [0, 2])
@pytest.mark.parametrize("guided", [False, True])
def test_one_iteration_equals_enumeration(smoothing, guided):
    sentences = make_random_corpus(40, 5)
    generator = np.random.default_rng(1)
    trees = [np.eye(len(s.words) + 1)[[word.head for word in s.words]] for s in sentences]
    guides = [generator.random(tree.shape) if guided else np.ones(tree.shape) for tree in trees]
    start = run_reference_m_step(sentences, trees, smoothing)
    marginals, log_partitions = zip(
        *(enumerate_marginals(a + np.log(g)) for a, g in zip(start, guides, strict=True)),
        strict=True,
    )
    model = fit_model(
        sentences, iterations=1, smoothing=smoothing, guides=guides if guided else None
    )

    word_count = sum(map(len, trees))
    assert model.history[0].training == pytest.approx(sum(log_partitions) / word_count, abs=1e-5)
    assert model.frequencies.sum() == word_count
    assert model.totals.sum() == pytest.approx(word_count)
    for sentence, arcs in zip(
        sentences, run_reference_m_step(sentences, marginals, smoothing), strict=True
    ):
        actual = model.arc_scores(sentence.forms)
        np.fill_diagonal(actual[:, 1:], -np.inf)
        assert_allclose(actual, arcs, atol=1e-4)


@pytest.mark.parametrize("start", ["trees", "random"])
def test_unsmoothed_likelihood_is_non_decreasing(start):
    model = fit_model(make_random_corpus(200, 25, 60), iterations=30, smoothing=0, start=start)
    likelihoods = [iteration.training for iteration in model.history]
    assert len(likelihoods) == 31
    assert np.diff(likelihoods).min() > -1e-6
    assert likelihoods[-1] > likelihoods[0] + 0.01


def test_held_out_sentences_are_scored_but_not_trained_on():
    sentences, settings = make_random_corpus(60, 12, 500), EmSettings(iterations=2, held_out=0.25)
    corpus = read_corpus(sentences, settings, seed=3)
    assert len(corpus.held_out_indices) == 15
    assert set(corpus.held_out_indices) != set(
        read_corpus(sentences, settings, seed=4).held_out_indices
    )
    model = fit(sentences, settings, seed=3)
    training_only_model = fit_model(
        [sentences[index] for index in corpus.training_indices], iterations=2
    )
    assert model.vocabulary == training_only_model.vocabulary
    assert np.array_equal(model.counts, training_only_model.counts)
    assert all(iteration.held_out < iteration.training for iteration in model.history)

    held_out = [sentences[index].forms for index in corpus.held_out_indices]
    total = sum(compute_reference_log_partition(model.arc_scores(forms)) for forms in held_out)
    assert model.history[-1].held_out == pytest.approx(total / sum(map(len, held_out)), abs=1e-5)


def test_random_initialization_is_seeded_and_needs_no_heads():
    sentences = [make_sentence(" ".join(sentence.forms)) for sentence in make_random_corpus(20, 8)]
    first, repeated, other = (
        fit_model(sentences, seed, start="random").counts for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_initialization_ignores_missing_heads():
    model = fit_model([make_sentence("a b c", [2, None, None]), make_sentence("c")], iterations=0)
    assert model.totals.sum() == 1
    assert model.totals[model.encode_forms(["b"])].tolist() == [[0, 1]]


def test_sentences_without_a_tree_are_counted_and_skipped(caplog):
    crossing, projective = make_sentence("a b c d", [3, 4, 0, 3]), make_sentence("e f", [0, 1])
    model = fit_model([crossing, projective], smoothing=0)
    assert {iteration.training_without_tree for iteration in model.history} == {1}
    assert model.history[-1].training == pytest.approx(0, abs=1e-5)
    assert "1 training and 0 held-out sentences have no possible tree" in caplog.text
    with pytest.raises(InputError, match="increase em\\.smoothing"):
        fit_model([crossing], smoothing=0)


def test_long_sentences_are_skipped_without_shifting_guide_indices(caplog):
    lengths = [MAX_SENTENCE_LENGTH + 1, MAX_SENTENCE_LENGTH, 2]
    sentences = [make_sentence(f"w{length} " * length, range(length)) for length in lengths]
    model = fit_model(sentences, iterations=1, guides=[np.ones((n, n + 1)) for n in lengths])
    assert model.vocabulary == [f"w{MAX_SENTENCE_LENGTH}", "w2"]
    assert model.totals.sum() == pytest.approx(MAX_SENTENCE_LENGTH + 2, abs=0.01)
    assert f"over {MAX_SENTENCE_LENGTH} words are skipped: 1 in total" in caplog.text
    with pytest.raises(InputError, match=f"no sentence of at most {MAX_SENTENCE_LENGTH} words"):
        fit_model(sentences[:1])


@pytest.mark.parametrize("guides", [[], [np.ones((2, 2))], [np.full((2, 3), -1.0)]])
def test_fit_rejects_invalid_guides(guides):
    with pytest.raises(ValueError, match="guide"):
        fit_model([make_sentence("a b", [0, 1])], guides=guides)
