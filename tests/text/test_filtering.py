import textwrap
import unicodedata

import pytest

from support import INPUTS, make_sentence
from udgraft.runs.recipe import TextSettings
from udgraft.text import filtering
from udgraft.text.corpora import find_raw_text, sample_raw_text
from udgraft.text.filtering import LeakFilter, SentenceFilter
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.catalogue import Catalogue

LEAK_DATA = INPUTS / "safety/leak"
HELD_OUT = [
    "Ọjọ́ dára .",
    "İyi kız geldi",
    "one two d' ar five six seven eight nine ten",
    "Tumakbo ang pusa kahapon .",
    "Oo .",
    "A .",
    "12 .",
    "ผม ชอบ แมว ตัว นี้ มาก",
    "เขา ไป โรงเรียน ทุก วัน ตอน เช้า กับ น้อง สาว ของ เขา",
    "ฝน หยุด",
]


def make_filter(*texts):
    return LeakFilter(map(make_sentence, texts))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("“ỌJỌ́   DÁRA!”", True),
        (unicodedata.normalize("NFD", "ọjọ́dára"), True),
        ("Ọjọ̀ dara", True),
        ("iyi KIZ geldi.", True),
        ("Zero: one, two d’ar five six seven EIGHT and more", True),
        ("two d'ar five six seven eight", False),
        ("...", False),
        ("17\tTumakbo ang pusa kahapon.", True),
        ("Sabi niya na tumakbo ang pusa kahapon at umuwi.", True),
        ("Tumakbo ang aso kahapon.", False),
        ("สวัสดีครับผมชอบแมวตัวนี้มากขอบคุณ", True),
        ("วันนี้เขาไปโรงเรียนทุกวันตอนเช้ากับเพื่อน", True),
        ("เขาไปโรงเรียนทุกวัน", False),
        # Short held-out sentences match only as complete sentences.
        ("Ọjọ́ dára gan.", False),
        ("Ọjọ́ dára, ó sì gbóná.", False),
        ("Ó dé. Ọjọ́ dára. Ó lọ.", True),
        ("12 Ọjọ́ dára. Ó lọ.", True),
        ("สวัสดี ฝนหยุด ขอบคุณ", True),
        ("วันนี้ฝนหยุดแล้ว", False),
        ("3 Oo!", True),
        ("Oo. Umuwi na siya.", True),
        ("Oo, umuwi na ang totoo.", False),
        ("A. Umuwi siya. 12. Kumain siya.", False),
    ],
)
def test_held_out_sentences_are_detected(text, expected):
    assert make_filter(*HELD_OUT).is_leak(text) is expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Ħadd ma ħareġ mill-ħanut", "Hadd ma hareg mill hanut"),
        ("Słońce było już wysoko", "Slonce bylo juz wysoko"),
        ("ذَهَبَ الوَلَدُ إِلَى المَدْرَسَةِ الكَبِيرَةِ", "ذهـــب الولد الى المدرسة الكبيرة"),
        ("علي يك كتاب بزرگ خريد", "علی یک کتاب بزرگ خرید"),
        ("הַיֶּלֶד הָלַךְ לְבֵית הַסֵּפֶר", "הילד הלך לבית הספר"),
        ("Cɛ bɛ sɔrɔ dɔgɔ kɔnɔ", "Cè bè sòrò dògò kònò"),
        ("Xkʼam ri akʼal ri kʼuxʼ", "Xk'am ri ak’al ri kꞌuxʔ"),
        ("Мен бүгін қалаға бардым", "Мен бугiн калага бардым"),
        ("Đây là đường của tôi", "Day la duong cua toi"),
        ("ሠላም ለዓለም ሁሉ ይሁን ፀሐይ", "ሰላም ለዓለም ሁሉ ይሁን ጸሀይ"),
        ("他们 在 学校 学习 汉语", "他們 在 學校 學習 漢語"),
        ("वह २०२० में ज़रूर यहाँ आया", "वह 2020 में जरूर यहां आया"),
        ("Die Straße ist sehr groß", "DIE STRASSE IST SEHR GROSS"),
    ],
)
def test_spelling_variants_match_in_both_directions(first, second):
    assert make_filter(first).is_leak(f"x {second} y")
    assert make_filter(second).is_leak(f"x {first} y")


@pytest.mark.parametrize(
    ("held_out", "clean"),
    [("वह लड़का घर गया था", "वह लड़की घर गयी थी"), ("அவன் பாடம் படித்தான்", "அவன் படம் பிடித்தான்")],
)
def test_abugida_vowels_distinguish_sentences(held_out, clean):
    assert not make_filter(held_out).is_leak(clean)


@pytest.mark.parametrize("offset", [0, 494, 495, 496, 510, 511, 512])
def test_match_across_lines_marks_only_its_lines_at_any_batch_offset(offset):
    leaked = ["Sabi niya: tumakbo ang", "pusa", "kahapon. Umuwi siya. Ọjọ́", "dára."]
    lines = ["Malinis ito."] * offset + leaked + ["Malinis ito."] * 600
    marked = [*make_filter(*HELD_OUT).mark_leaks(lines)]
    assert [line for line, _ in marked] == lines
    assert [line for line, is_leak in marked if is_leak] == leaked


def test_remove_leaks_keeps_the_other_sentences_of_a_paragraph():
    paragraph = "Umuwi siya. Tumakbo ang pusa kahapon. Malayo pa ang bayan."
    for width in (20, 30, 100):
        remainder = " ".join(make_filter(*HELD_OUT).remove_leaks(textwrap.wrap(paragraph, width)))
        assert remainder == "Umuwi siya. Malayo pa ang bayan."


def test_empty_filter_detects_nothing():
    assert [*make_filter().remove_leaks(["a. b", "c"])] == ["a. b", "c"]
    assert not make_filter("_ _ _", "...").is_leak("...")


@pytest.mark.parametrize("label", ["tl", "fil", "Filipino", "tl-PH", "tgl_Latn"])
def test_numbered_test_sentences_are_dropped_under_any_language_label(label):
    catalogue = Catalogue(LEAK_DATA / "ud")
    language = catalogue.resolve_language(label)
    leak_filter = LeakFilter.from_files(catalogue.get_held_out_files(language))
    sentence_filter = SentenceFilter(TextSettings(), leak_filter, 1, Pipeline())
    sample = sample_raw_text([find_raw_text(LEAK_DATA, language)], sentence_filter, 10, "all")
    assert sentence_filter.drop_counts == {filtering.LEAK: 4}
    assert len(sample.unlabelled_sentences + sample.em_sentences) == 4


def test_parallel_lines_with_two_test_sentences_are_dropped():
    leak_filter = LeakFilter.from_files(LEAK_DATA.glob("ud/*/*.conllu"))
    sentence_filter = SentenceFilter(TextSettings(), leak_filter, 1, Pipeline())
    lines = (LEAK_DATA / "parallel/x.tl.txt").read_text().splitlines()
    assert [*map(sentence_filter.filter_sentence, lines)] == [None, None]
    assert sentence_filter.drop_counts == {filtering.LEAK: 2}
