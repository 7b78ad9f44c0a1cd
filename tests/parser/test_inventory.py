import random
from itertools import product

import numpy as np
import pytest

from support import make_sentence
from udgraft.augment import label_support
from udgraft.errors import InputError
from udgraft.parser.inventory import (
    LabelInventory,
    add_tag_hints,
    apply_label_file,
    extend_inventory,
)
from udgraft.parser.label_filter import LabelFilter
from udgraft.parser.lemmas import compute_edit_script
from udgraft.treebank.labels import TAG_ORDER
from udgraft.treebank.sentence import Row, Sentence

STRICT = LabelInventory(features={}, subtypes=[], lemma_scripts=[])


def restrict_word(inventory, form, upos="NOUN", feats="_", lemmas=()):
    word = Row("1", form, upos=upos, feats=feats)
    scripts = np.array([[compute_edit_script(form, lemma) for lemma in lemmas]], object)
    LabelFilter(inventory).restrict_words([word], scripts)
    return word


def test_supported_features_are_universal_consistent_and_contrastive():
    words = []
    for index, (form, number) in product(range(12), [("dar", "Sing"), ("djar", "Plur")]):
        case = ("Acc", "Dat", "Nom")[index % 3]
        feats = f"Case={case}|NounClass=Wol{len(form)}|Number={number}|Person=3"
        words.append(Row("1", form, upos="NOUN", feats=feats))
    features = label_support.find_contrastive_features(words)
    assert features == {"NOUN": ["Number=Plur", "Number=Sing"]}
    inventory = LabelInventory(features=features)
    assert restrict_word(inventory, "x", "NOUN", words[0].feats).feats == "Number=Sing"
    assert restrict_word(inventory, "x", "ADP", words[0].feats).feats == "_"


@pytest.mark.parametrize("seed", range(5))
def test_productive_rules_equal_enumeration(seed):
    words = ["".join(letters) for size in range(3, 8) for letters in product("ab", repeat=size)]
    vocabulary = {*random.Random(seed).sample(words, 80 + 20 * seed)}
    affixes = ["".join(letters) for size in range(3) for letters in product("ab", repeat=size)]
    expected = set()
    for old, new in product(affixes, repeat=2):
        stems = [w.removesuffix(old) for w in vocabulary if w[3:].endswith(old)]
        count = sum(stem + new in vocabulary for stem in stems)
        if old[:1] != new[:1] and count >= max(10, len(stems) / 5):
            expected.add((old, new))
    assert expected
    edits = {(length, new) for length in range(3) for new in affixes}
    assert {*label_support.find_productive_rules([*vocabulary], edits)} == expected


@pytest.mark.parametrize(
    ("form", "upos", "candidates", "expected"),
    [
        ("Kitaplar", "NOUN", ["kitapl", "kitap"], "kitap"),
        ("Kazanlar", "PROPN", ["kazan"], "Kazan"),
        ("nakitap", "VERB", ["kitap"], "kitap"),
        ("dollar", "NOUN", ["dollar", "dol"], "dollar"),
        ("Hu", "PRON", ["moom"], "hu"),
        ("İZ", "NOUN", ["İ"], "İz"),
    ],
)
def test_lemma_uses_productive_rule_or_falls_back_to_form(form, upos, candidates, expected):
    stems = [f"st{letter}m" for letter in "abcdefghijkl"]
    forms = [pattern.format(stem) for stem in stems for pattern in ("{}", "{}lar", "na{}")]
    scripts = [compute_edit_script(form, "kitap") for form in ("kitaplar", "kitapar", "nakitap")]
    inventory = label_support.infer_inventory([], forms, scripts)
    assert restrict_word(inventory, form, upos, lemmas=candidates).lemma == expected


def test_gold_sentences_extend_each_list():
    word = Row("1", "Hu", "huwa", "AUX", "_", "PronType=Int,Rel", 0, "aux:pass")
    initial = STRICT.model_copy(update={"fixed_tags": {"hu": ["PRON"]}})
    inventory = extend_inventory(initial, [Sentence([word])])
    restricted = restrict_word(inventory, "hu", "AUX", "Case=Nom|PronType=Rel", ["moom", "huwa"])
    assert (restricted.feats, restricted.lemma) == ("PronType=Rel", "huwa")
    relations = LabelFilter(inventory).restrict_relations(["aux:pass", "nmod:poss", "nsubj:outer"])
    assert relations == ["aux:pass", "nmod", "nsubj:outer"]
    assert inventory.fixed_tags == {"hu": ["AUX", "PRON"]}
    assert extend_inventory(LabelInventory(), [Sentence([word])]) == LabelInventory()


def test_hint_yields_to_confident_tagger_and_fixed_tag_does_not():
    inventory = LabelInventory(fixed_tags={"ta'": ["ADP"]})
    inventory = add_tag_hints(inventory, [("Kiel", "VERB"), ("ta'", "VERB")])
    words = make_sentence("kiel kiel Ta’ other").words
    probabilities = np.zeros((4, len(TAG_ORDER)), np.float32)
    probabilities[:, TAG_ORDER.index("NOUN")] = noun = np.array([0.8, 0.99, 1, 0.8])
    probabilities[:, TAG_ORDER.index("VERB")] = 1 - noun
    for word in words:
        word.upos = "NOUN"
    weighted = LabelFilter(inventory).retag_words(words, probabilities)
    assert [word.upos for word in words] == ["VERB", "NOUN", "ADP", "NOUN"]
    assert weighted[2, TAG_ORDER.index("ADP")] == 1
    assert (weighted[3] == probabilities[3]).all()


def test_label_file_replaces_only_its_own_lists(tmp_path):
    text = '\ufefffeatures = ["Tense", "Number=Sing, Plur"]\r\n[tags]\r\npron = ["Jien"]\r\n'
    (path := tmp_path / "mt.toml").write_text(text + 'AUX = ["jien"]', newline="")
    initial = LabelInventory(features={"NOUN": ["Case=Nom"]}, subtypes=["nmod:poss"])
    inventory = apply_label_file(initial, path)
    assert inventory.subtypes == ["nmod:poss"]
    assert inventory.fixed_tags == {"jien": ["AUX", "PRON"]}
    for number, expected in (("Plur", "Number=Plur|Tense=Past"), ("Dual", "Tense=Past")):
        feats = f"Case=Nom|Number={number}|Tense=Past"
        assert restrict_word(inventory, "x", feats=feats).feats == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('features = [\n"Case",\n"number=sing"]', "line 3: 'number=sing' is not a feature"),
        ('features = [""]', "line 1: '' is not a feature"),
        ('\nsubtypes = ["poss"]', "line 2: 'poss' is not a UD relation"),
        ('\nfeatures = "Case"', "line 2: features must be a list"),
        ('[tags]\nPREP = ["fi"]', "line 2: 'PREP' is not a universal tag"),
        ('[tags]\nADP = ["fi, bi"]', "line 2: 'fi, bi' has a comma"),
        ('[tags]\nADP = ["fi"]\nsubtypes = []', "line 3: subtypes is invalid here"),
        ('PRON = ["hu"]', "line 1: PRON is invalid here"),
        ("features = [“Case”]", "at line 1.*straight double quotes"),
    ],
)
def test_invalid_label_file_names_line_and_cause(tmp_path, text, expected):
    (path := tmp_path / "mt.toml").write_text(text)
    with pytest.raises(InputError, match=expected):
        apply_label_file(STRICT, path)
