import random

import numpy as np
import pytest

from udgraft.data.directory import SAMPLE_DATA
from udgraft.data.metalanguages import identify_metalanguage
from udgraft.data.word_lists import WordEntry, compute_translation_weights, list_tag_hints
from udgraft.projection.aligners import align_with_hmm, has_enough_evidence
from udgraft.projection.alignment import SentencePair


@pytest.mark.parametrize(
    ("gloss", "expected"),
    [
        ("the dog", {"dog": 1}),
        ("to eat (of animals)", {"eat": 1}),
        ("eat.IPFV-3SG", {"eat": 1}),
        ("spider monkey", {"spider": 1 / 2, "monkey": 1 / 2}),
        ("dog; hound", {"dog": 2 / 3, "hound": 1 / 3}),
        ("to be", {"be": 1}),
        ("the", {"the": 1}),
        ("NEG", {"not": 1}),
        ("1sg", {"I": 1}),
        ("WATER", {"water": 1}),
        ("ERG", None),
    ],
)
def test_gloss_is_reduced_to_its_translation_words(gloss, expected):
    weights = compute_translation_weights([WordEntry("x", gloss)]).get("x")
    assert weights == (expected and pytest.approx(expected))


def test_parts_of_speech_are_mapped_to_tags():
    labels = ["n.m.", "Transitive verb", "Proper noun", "SCONJ", "conj", "ideophone", ""]
    hints = (list_tag_hints([WordEntry("x", "", label)]) for label in labels)
    tags = [" ".join(tag for _, tag in pairs) for pairs in hints]
    assert tags == ["NOUN", "VERB", "PROPN", "SCONJ", "CCONJ SCONJ", "", ""]


def test_only_metalanguages_are_identified():
    for path in SAMPLE_DATA.glob("parallel/*.txt"):
        code = path.name.split(".")[1]
        expected = code if code in ("en", "fr") else None
        assert identify_metalanguage(path.read_text("utf-8").splitlines()) == expected


def test_priors_align_words_that_occur_once():
    generator, pairs, orders = random.Random(1), [], []
    for start in range(100, 200, 5):
        orders.append(order := generator.sample(range(5), 5))
        target = [f"{start + index}t" for index in range(5)]
        pairs.append(SentencePair(target, [f"{start + index + 100}s" for index in order]))
    priors = {f"{number}t": {f"{number + 100}s": 1.0} for number in range(100, 200)}
    assert has_enough_evidence(pairs, priors)
    assert not has_enough_evidence(pairs, dict([*priors.items()][:5]))
    assert [np.argmax(x, axis=0).tolist() for x in align_with_hmm(pairs, priors)] == orders
    assert [np.argmax(x, axis=0).tolist() for x in align_with_hmm(pairs)] != orders
