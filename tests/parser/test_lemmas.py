import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from udgraft.parser.lemmas import apply_edit_script, compute_edit_script
from udgraft.treebank.conllu import read_conllu

WORDS = st.text("abAB'-İıIißẞΣςσǅéÉ字", min_size=1, max_size=8)


@given(WORDS, WORDS)
def test_edit_script_converts_its_form_into_its_lemma(form, lemma):
    assert apply_edit_script(compute_edit_script(form, lemma), form) == lemma


def test_edit_scripts_generalize_to_other_words():
    assert apply_edit_script(compute_edit_script("Ponies", "pony"), "CITIES") == "city"
    assert apply_edit_script(compute_edit_script("gemacht", "machen"), "gesagt") == "sagen"
    assert apply_edit_script(compute_edit_script("PARIS", "Paris"), "oslo") == "Oslo"
    assert apply_edit_script(compute_edit_script("walking", "walk"), "is") is None


def test_treebank_lemmas_round_trip(real_data):
    for path in sorted(real_data.glob("ud/UD_[GKTV]*/*-dev.conllu")):
        for form, lemma in {(w.form, w.lemma) for s in read_conllu(path) for w in s.words}:
            expected = unicodedata.normalize("NFC", lemma)
            assert apply_edit_script(compute_edit_script(form, lemma), form) == expected
