"""Tests of the scorer, with the official scorer as the reference."""

import copy
import io
import random
import tracemalloc
import unicodedata
from itertools import pairwise

import pytest
from udtools import udeval

from support import INPUTS, make_sentence
from udgraft.errors import InputError
from udgraft.evaluation.counts import sentence_counts
from udgraft.evaluation.scores import METRICS, Score, score
from udgraft.evaluation.segments import diff_analyses
from udgraft.treebank.conllu import format_sentence, parse_conllu, read_conllu
from udgraft.treebank.sentence import Row, Sentence

LABELS = {
    "lemma": ["_", "é", "b"],
    "upos": ["NOUN", "ADP"],
    "xpos": ["_", "né"],
    "feats": ["_", "Case=Nom", "Case=Nom|Typo=Yes", "Case=Nom|Number=Sing", "Number=Sing|Case=Nom"],
    "deprel": ["nmod", "nmod:poss", "obj", "case", "det", "punct", "unknown"],
}
FORMS = ["a", "A", "b", "é", "ab", "a b", "한"]


def format_sentences(sentences):
    return "".join(map(format_sentence, sentences))


def compute_official_scores(gold, system):
    loaded = [
        udeval.load_conllu(io.StringIO(format_sentences(side)), "", {}) for side in (gold, system)
    ]
    return {
        metric: Score(actual.correct, actual.gold_total, actual.system_total, actual.aligned_total)
        for metric, actual in udeval.evaluate(*loaded).items()
        if metric in METRICS
    }


def sample_word(rng, form):
    return Row("", form, **{column: rng.choice(values) for column, values in LABELS.items()})


def sample_token(rng, form, multiword_probability):
    """Return `form` and its words, which are several with `multiword_probability`."""
    if rng.random() < multiword_probability:
        return form, [sample_word(rng, rng.choice(FORMS)) for _ in range(rng.randint(2, 3))]
    return form, [sample_word(rng, form)]


def corrupt_tokens(rng, tokens, probability, multiword_probability):
    """Return `tokens` with random merges, splits and label changes, and the same text."""
    changed = []
    for form, words in copy.deepcopy(tokens):
        if rng.random() >= probability:
            changed.append((form, words))
        elif changed and rng.random() < 0.4:
            changed.append(sample_token(rng, changed.pop()[0] + form, multiword_probability))
        else:
            changed += [
                sample_token(rng, character, multiword_probability)
                for character in form.replace(" ", "")
            ]
    for _, words in changed:
        for word in words:
            for column, values in LABELS.items():
                if rng.random() < 0.1:
                    setattr(word, column, rng.choice(values))
    return changed


def build_sentences(rng, tokens, boundary_probability):
    """Split `tokens` into sentences in which most words depend on the previous word."""
    boundaries = [
        boundary
        for boundary in range(1, len(tokens))
        if (boundary % 5 == 0) ^ (rng.random() < boundary_probability)
    ]
    for start, end in pairwise([0, *boundaries, len(tokens)]):
        rows, count = [], 0
        for form, words in tokens[start:end]:
            if len(words) > 1:
                rows.append(Row(f"{count + 1}-{count + len(words)}", form))
            for word in words:
                word.head = rng.randint(1, count) if count and rng.random() < 0.2 else count
                count += 1
                word.id = str(count)
                rows.append(word)
            if rng.random() < 0.03:
                rows.append(Row(f"{count}.1", "elided"))
        yield Sentence(rows)


def sample_parse_pair(seed, token_probability, multiword_probability, boundary_probability):
    rng = random.Random(seed)
    tokens = [sample_token(rng, rng.choice(FORMS), multiword_probability) for _ in range(60)]
    system = corrupt_tokens(rng, tokens, token_probability, multiword_probability)
    return list(build_sentences(rng, tokens, 0)), list(
        build_sentences(rng, system, boundary_probability)
    )


@pytest.mark.parametrize("token_probability", [0, 0.2, 0.9])
@pytest.mark.parametrize("multiword_probability", [0, 0.3])
@pytest.mark.parametrize("boundary_probability", [0, 0.2])
def test_counts_match_official_scorer(
    token_probability, multiword_probability, boundary_probability
):
    for seed in range(25):
        gold, system = sample_parse_pair(
            seed, token_probability, multiword_probability, boundary_probability
        )
        assert score(gold, system) == compute_official_scores(gold, system), seed
        assert score(system, gold) == compute_official_scores(system, gold), seed


def test_counts_match_official_scorer_on_real_parse(real_data):
    directory = real_data / "format-cases/eval"
    gold = list(read_conllu(directory / "cs_pud-gold.conllu"))
    system = list(read_conllu(next(directory.glob("*udpipe*.conllu"))))
    assert score(gold, system) == compute_official_scores(gold, system)


def test_multiword_token_aligns_with_words_of_previous_sentence():
    contraction = make_sentence("de le", [0, 1])
    contraction.rows.insert(0, Row("1-2", "du"))
    gold = [make_sentence("axde", [0]), contraction]
    system = [make_sentence("a x de", [0, 1, 1]), make_sentence("du", [0])]
    assert score(gold, system)["Words"].correct == 1
    assert score(gold, system) == compute_official_scores(gold, system)


@pytest.mark.parametrize("token_probability", [0, 0.3])
def test_nfd_and_nfc_give_equal_scores(token_probability):
    def decompose_sentences(sentences):
        return parse_conllu(io.StringIO(unicodedata.normalize("NFD", format_sentences(sentences))))

    for seed in range(10):
        gold, system = sample_parse_pair(seed, token_probability, 0.3, 0.1)
        expected = score(gold, system)
        assert score(gold, decompose_sentences(system)) == expected
        assert score(decompose_sentences(gold), system) == expected


def test_space_characters_in_tokens_are_ignored():
    spaces = [chr(code) for code in range(0x10000) if unicodedata.category(chr(code)) == "Zs"]
    spaced = Sentence([Row("1", f"a{''.join(spaces)}b", head=0)])
    assert score([spaced], [make_sentence("ab", [0])])["Words"].f1 == 100


def test_form_of_only_spaces_is_rejected():
    with pytest.raises(InputError, match="FORM has only spaces"):
        score([Sentence([Row("1", " ", head=0)])], [make_sentence("a", [0])])


def test_empty_nodes_are_not_scored():
    path = INPUTS / "empty_nodes.conllu"
    assert score(read_conllu(path), read_conllu(path))["LAS"] == Score(11, 11, 11, 11)


def test_shard_scores_sum_to_total_score():
    gold, system = sample_parse_pair(0, 0, 0.3, 0)
    shards = [score(gold[rank::3], system[rank::3]) for rank in range(3)] + [score([], [])]
    pooled = {metric: sum((shard[metric] for shard in shards), Score()) for metric in METRICS}
    assert pooled == score(gold, system)


def test_score_ratios_are_percentages():
    assert Score(3, gold=4, system=6, aligned=3).get_percentages() == pytest.approx(
        {"precision": 50, "recall": 75, "f1": 60, "aligned_accuracy": 100}
    )
    assert Score().get_percentages() == {"precision": 0, "recall": 0, "f1": 0}


def test_memory_is_independent_of_file_size():
    starts_with_multiword_token = list(read_conllu(INPUTS / "multiword_tokens.conllu"))[1]
    lines = format_sentence(starts_with_multiword_token).splitlines(keepends=True) * 1000
    tracemalloc.start()
    try:
        assert score(parse_conllu(lines), parse_conllu(lines))["Sentences"].correct == 1000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 200_000


@pytest.mark.parametrize(
    "probabilities", [(0, 0, 0), (0.2, 0.3, 0), (0.2, 0.3, 0.2), (0.9, 0.3, 0.5)]
)
def test_sentence_counts_sum_to_total_score(probabilities):
    for seed in range(15):
        gold, system = sample_parse_pair(seed, *probabilities)
        counts = sentence_counts(gold, system)
        totals = [[s.correct, s.gold, s.system] for s in score(gold, system).values()]
        assert counts.sum(axis=0).tolist() == totals
        assert counts[:, METRICS.index("LAS"), 1].tolist() == [len(s.words) for s in gold]
        assert (counts[..., 0] <= counts[..., 1:].min(axis=-1)).all()


def test_sentence_counts_match_official_scorer():
    gold, system = sample_parse_pair(0, 0, 0.3, 0)
    for actual, *pair in zip(sentence_counts(gold, system), gold, system, strict=True):
        official = compute_official_scores(pair[:1], pair[1:])
        expected = [[official[m].correct, official[m].gold, official[m].system] for m in METRICS]
        assert actual.tolist() == expected


def test_system_words_count_in_gold_sentence_where_they_start():
    gold = [make_sentence("a b", [0, 1]), make_sentence("c d e", [0, 1, 2])]
    counts = sentence_counts(gold, [make_sentence("a bc d e", [0, 1, 2, 3])])
    assert counts[:, METRICS.index("Words")].tolist() == [[1, 2, 2], [2, 3, 2]]
    assert counts[:, METRICS.index("UAS")].tolist() == [[1, 2, 2], [1, 3, 2]]
    assert counts[:, METRICS.index("Sentences")].tolist() == [[0, 1, 1], [0, 1, 0]]
    assert sentence_counts([], []).shape == (0, len(METRICS), 3)


def test_diff_marks_match_official_error_counts():
    for seed in range(20):
        gold, system = sample_parse_pair(seed, 0.2, 0.3, 0.2)
        official = compute_official_scores(gold, system)
        for nodes in diff_analyses([gold, system], subtypes=False):
            assert all(a.position < b.position for a, b in pairwise(nodes))
            marks = [n.differences for n in nodes if n.row.is_word and "word" not in n.differences]
            assert len(marks) == official["Words"].correct
            for metric, difference_types in {"UPOS": {"tag"}, "LAS": {"head", "relation"}}.items():
                assert (
                    sum(not difference_types & mark for mark in marks) == official[metric].correct
                )
