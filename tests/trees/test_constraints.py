"""The level-3 checker and the constrained decoder, against the official UD validator."""

import io
from itertools import product

import numpy as np
import pytest
from udtools import Validator
from udtools.incident import Error

from support import make_sentence, run_udgraft
from udgraft.treebank import guidelines
from udgraft.treebank.conllu import format_sentence, read_conllu
from udgraft.treebank.guidelines import GuidelineChecker, GuidelineViolation
from udgraft.treebank.labels import RELATION_ORDER, TAG_ORDER
from udgraft.treebank.sentence import reconstruct_text
from udgraft.treebank.structure import has_crossing_arcs, is_tree
from udgraft.trees.constraints import decode_constrained
from udgraft.trees.decode import ArcScores, decode, decode_batch

FEATURES = ["_", "_", "Polarity=Neg", "Poss=Yes", "Typo=Yes", "ExtPos=ADP", "ExtPos=PROPN"]
RELATIONS = [r for r in RELATION_ORDER if r != "root"]
VALIDATOR = Validator(lang="ud", level=3, output=None)


def list_official_errors(sentence):
    sentence.comments = ["# sent_id = 1", f"# text = {reconstruct_text(sentence).strip()}"]
    state = VALIDATOR.validate_file_handle(io.StringIO(format_sentence(sentence)))
    VALIDATOR.validate_end(state)
    return [incident.testid for incident in state.error_tracker if isinstance(incident, Error)]


def has_errors(sentence):
    return GuidelineViolation in map(type, GuidelineChecker().find_problems(sentence))


def make_tree(*words):
    """Return a sentence for (head, relation, tag) triples."""
    sentence = make_sentence("w " * len(words))
    for word, values in zip(sentence.words, words, strict=True):
        word.head, word.deprel, word.upos = values
    return sentence


def constrain_tree(arcs, relations, tags):
    """Decode one sentence from a {value: probability} mapping for each word and each column."""

    def build_scores(rows, order):
        return np.log([[row.get(value, 1e-6) for value in order] for row in rows])

    scores = ArcScores.from_matrices([build_scores(arcs, range(1 + len(arcs)))])
    sentence = make_tree(*((0, "_", max(row, key=row.get)) for row in tags))
    trees = np.asarray(guidelines.encode_words(sentence.words))
    trees[:, guidelines.HEAD] = decode_batch(scores, "eisner") - 1
    label_scores = build_scores(relations, RELATION_ORDER), build_scores(tags, TAG_ORDER)
    result = decode_constrained(trees, scores, *label_scores, "eisner")
    return [(head + 1, RELATION_ORDER[r], TAG_ORDER[tag]) for head, r, tag, *_ in result.tolist()]


def test_checker_agrees_on_every_tag_and_dependent_of_every_relation():
    trees = [
        make_tree((0, "root", "VERB"), (1, relation, tag))
        for relation, tag in product(RELATIONS, TAG_ORDER)
    ]
    tags = {"aux": "AUX", "cop": "AUX", "punct": "PUNCT", "nummod": "NUM", "goeswith": "X"}
    tags |= dict.fromkeys(["det", "expl", "nmod", "obj"], "PRON")
    heads = ["aux", "case", "cc", "clf", "cop", "det", "fixed", "goeswith", "mark", "obj", "punct"]
    for first, second in product(heads, RELATIONS):
        arcs = [(1, first, tags.get(first, "ADV")), (2, second, tags.get(second, "ADV"))]
        trees.append(make_tree((0, "root", "VERB"), *arcs))
    for tree in trees:
        assert has_errors(tree) == bool(list_official_errors(tree)), format_sentence(tree)


@pytest.mark.parametrize("decoder", ["eisner", "mst"])
def test_random_scores_decode_to_valid_trees_and_mutations_are_detected(decoder):
    generator = np.random.default_rng(1)
    sentences = [make_sentence("w " * length) for length in generator.integers(1, 12, 200)]
    words = [word for sentence in sentences for word in sentence.words]
    arcs = ArcScores.from_matrices(
        [generator.normal(0, 3, (len(s.words), 1 + len(s.words))) for s in sentences]
    )
    relation_scores = generator.normal(0, 2, (len(words), len(RELATION_ORDER)))
    for relation in ("case", "det", "fixed", "goeswith", "nsubj", "obj", "obl", "punct"):
        relation_scores[:, RELATION_ORDER.index(relation)] += 3
    relation_scores[:, RELATION_ORDER.index("goeswith")] += 3
    tag_scores = generator.normal(0, 1, (len(words), len(TAG_ORDER)))
    for word, tag_id in zip(words, tag_scores.argmax(1), strict=True):
        word.upos, word.feats = TAG_ORDER[tag_id], str(generator.choice(FEATURES))
    trees = np.asarray(guidelines.encode_words(words))
    trees[:, guidelines.HEAD] = decode_batch(arcs, decoder) - 1

    result = decode_constrained(trees, arcs, relation_scores, tag_scores, decoder)
    for word, (head, relation_id, tag_id, *_) in zip(words, result.tolist(), strict=True):
        word.head, word.deprel = head + 1, RELATION_ORDER[relation_id]
        if word.upos != TAG_ORDER[tag_id] or word.deprel == "goeswith":
            word.upos, word.feats = TAG_ORDER[tag_id], "_"
    assert {word.deprel for word in words} >= {"fixed", "goeswith", "punct"}
    for sentence in sentences:
        assert is_tree(sentence)
        assert decoder == "mst" or not has_crossing_arcs([word.head for word in sentence.words])
        assert not [*GuidelineChecker().find_problems(sentence)]
        assert not list_official_errors(sentence)

        length = len(sentence.words)
        scores = generator.random((length, 1 + length))
        scores[range(length), [word.head for word in sentence.words]] += 0.7
        for word, head in zip(sentence.words, decode(scores, "mst").tolist(), strict=True):
            word.head = head
        assert has_errors(sentence) == bool(list_official_errors(sentence)), sentence


@pytest.mark.parametrize(
    ("tag_probability", "expected"), [(0.9, ("obl", "NOUN")), (0.55, ("advmod", "ADV"))]
)
def test_tag_and_relation_conflict_is_resolved_by_joint_probability(tag_probability, expected):
    tags = [{"VERB": 1}, {"NOUN": tag_probability, "ADV": 1 - tag_probability}]
    tree = constrain_tree([{0: 1}, {1: 1}], [{}, {"advmod": 0.7, "obl": 0.3}], tags)
    assert tree[1][1:] == expected


@pytest.mark.parametrize(
    ("other_head", "expected"),
    [(0.4, [(3, "nsubj"), (4, "nsubj")]), (0.01, [(4, "obj"), (4, "nsubj")])],
)
def test_second_subject_is_reattached_or_relabelled_whichever_costs_less(other_head, expected):
    arcs = [{4: 1}, {4: 1 - other_head, 3: other_head}, {4: 1}, {0: 1}]
    relations = [{"nsubj": 0.9, "obj": 0.1}, {"nsubj": 0.8, "obj": 0.2}, {"ccomp": 1}, {}]
    tree = constrain_tree(arcs, relations, [{"NOUN": 1}] * 2 + [{"VERB": 1}] * 2)
    assert [word[:2] for word in tree[1::-1]] == expected


def test_check_lists_level_3_but_fails_only_if_strict(tmp_path):
    tree, path = make_tree((2, "conj", "NOUN"), (0, "root", "VERB")), tmp_path / "a.conllu"
    assert list_official_errors(tree) == ["right-to-left-conj"]
    path.write_text(format_sentence(tree))
    result = run_udgraft("treebank", "check", path)
    assert result.exit_code == 0
    assert "line 3: sentence 1: level 3: DEPREL conj requires a head to its left" in result.stdout
    assert "1 problem at level 3" in result.stderr
    assert run_udgraft("treebank", "check", "--strict", path).exit_code == 1


def test_checker_agrees_on_the_official_test_cases(real_data):
    for directory, exit_code in (("valid", 0), ("invalid-level3", 1)):
        for path in (real_data / "format-cases" / directory).glob("*.conllu"):
            assert run_udgraft("treebank", "check", "--strict", path).exit_code == exit_code, path


def test_checker_agrees_on_treebanks_that_predate_the_rules(real_data):
    paths = sorted((real_data / "ud-2.3").glob("*/*-test.conllu"))[:3]
    for sentence in (s for path in paths for s in [*read_conllu(path)][:60]):
        assert has_errors(sentence) == bool(list_official_errors(sentence)), sentence
