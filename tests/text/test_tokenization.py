import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from udgraft.text.tokenization import restore_case_and_apostrophes, tokenize_line


@pytest.mark.parametrize(
    ("text", "forms"),
    [
        ("C'hoant am eus, moc’h-gouez!", "C'hoant am eus , moc’h-gouez !"),
        ("Siya'y nag-aaral araw-araw.", "Siya'y nag-aaral araw-araw ."),
        ("Ọ̀pọ̀lọpọ̀ (ẹ́), rẹ́rìn-ín.", "Ọ̀pọ̀lọpọ̀ ( ẹ́ ) , rẹ́rìn-ín ."),
        ("'Pay 3,500.25 at 10:30...' -- U.S.", "' Pay 3,500.25 at 10:30 ... ' -- U.S."),
        (
            "See https://a.example/x?y=1, a@b.example.",
            "See https://a.example/x?y=1 , a@b.example .",
        ),
        ("தமிழ் மொழி. मराठी। می‌روم", "தமிழ் மொழி . मराठी । می‌روم"),
        ("👩‍🔬#1", "👩‍🔬 # 1"),
    ],
)
def test_word_internal_punctuation_is_not_split(text, forms):
    assert tokenize_line(text).forms == unicodedata.normalize("NFC", forms).split()
    assert tokenize_line(unicodedata.normalize("NFD", text)) == tokenize_line(text)


@given(st.text(st.characters(exclude_categories=["Cs", "Cf"]) | st.sampled_from("a1 .'-@:\u0301")))
def test_tokens_and_space_after_reconstruct_the_text(text):
    sentence = tokenize_line(text)
    rebuilt = "".join(row.form + ("" if row.misc != "_" else " ") for row in sentence.rows)
    expected = unicodedata.normalize("NFC", text.removeprefix("\ufeff"))
    assert rebuilt.strip() == sentence.get_comment("text") == " ".join(expected.split())
    assert all(form.split() == [form] for form in sentence.forms)


@pytest.mark.parametrize(
    ("language", "text", "words"),
    [
        ("en", "I don't know Ann’s o'clock.", "I do n't know Ann ’s o'clock ."),
        ("fr", "Qu'il l’a vu aujourd'hui", "Qu' il l’ a vu aujourd'hui"),
        ("it", "un'ora dell'anno", "un' ora dell' anno"),
        ("br", "c'hoant", "c'hoant"),
    ],
)
def test_clitic_rules_apply_by_language(language, text, words):
    assert tokenize_line(text, clitic_language=language).forms == words.split()


@pytest.mark.parametrize(
    ("form", "words", "expected"),
    [
        ("Au", "à le", "À le"),
        ("AU", "à le", "À LE"),
        ("d’Ar", "da ar", "da ar"),
        ("L’EAU", "l' eau", "L’ EAU"),
        ("l’Europe", "l' europe", "l’ Europe"),
        ("McDonaldng", "mcdonald -ng", "McDonald -ng"),
        ("Nguni’t", "ngunit 't", "Ngunit ’t"),
        ("İyidir", "iyi dir", "İyi dir"),
        ("E\u0301te\u0301ng", "été ng", "Été ng"),
    ],
)
def test_multiword_words_inherit_case_and_apostrophes(form, words, expected):
    assert restore_case_and_apostrophes(form, words.split()) == expected.split()
