import os
import re
import subprocess
import sys
import textwrap
import unicodedata
from io import StringIO

import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from support import INPUTS, assert_valid_ud
from udgraft.errors import InputError
from udgraft.runs.recipe import PipelineSettings
from udgraft.text import offsets
from udgraft.text.layout import assign_line_layouts, reject_table
from udgraft.text.pipeline import MAX_SENTENCE_TOKENS, Pipeline
from udgraft.text.reading import read_parallel_side, read_sentences
from udgraft.text.tokenization import normalize_line
from udgraft.treebank.annotation import set_tree
from udgraft.treebank.conllu import format_sentence, write_conllu
from udgraft.treebank.sentence import get_surface_tokens

SENTENCES = [
    "The otters swam down the river before anyone on the bank was awake.",
    "Dr. Hill counted them twice.",
    '"There were seven!" she wrote in her book, and closed it.',
    "Nobody at the station believed her.",
    "Would they come back in the spring, when the water ran high again?",
    "They did.",
]
STORY = " ".join(SENTENCES)
WRAPPED = f"{textwrap.fill(STORY, 60)}\n\n{textwrap.fill(STORY, 60)}\n"
PIECES = [*"aB1 .!?\"'|\\\n\t\r\u00a0\u2028\u0301\ufeff。ก", "\n\n", "\r\n", ". A", "Dr."]


def segment_string(text, layout="auto", pipeline=None):
    return [*(pipeline or Pipeline()).segment_text(StringIO(text, newline=""), layout)]


def get_texts(sentences):
    return [sentence.get_comment("text") for sentence in sentences]


def unescape_whitespace(value):
    escapes = {"s": " ", "t": "\t", "n": "\n", "p": "|", "\\": "\\"}
    return re.sub(
        r"\\(u....|.)", lambda m: escapes.get(m[1]) or chr(int(m[1][1:], 16)), value or ""
    )


def assert_lossless(text, sentences):
    """Assert that the tokens and their MISC attributes reconstruct `text` at their offsets."""
    text = unicodedata.normalize("NFC", StringIO(text.removeprefix("\ufeff"), newline=None).read())
    parts, length = [], 0
    for token in (token for sentence in sentences for token in get_surface_tokens(sentence)):
        before = unescape_whitespace(token.get_misc("SpacesBefore"))
        form = unescape_whitespace(token.get_misc("SpacesInToken")) or token.form
        start = length + len(before)
        assert token.get_misc("TokenRange") == f"{start}:{start + len(form)}"
        after = (
            ""
            if token.get_misc("SpaceAfter")
            else unescape_whitespace(token.get_misc("SpacesAfter"))
        )
        parts.append(before + form + (after or " " * (not token.get_misc("SpaceAfter"))))
        length += len(parts[-1])
    assert "".join(parts) in (text, f"{text} ") if parts else not normalize_line(text)


@pytest.mark.parametrize(
    "delimited",
    [
        "|".join(SENTENCES),
        "See No. 5 on p. 12.|J. R. Hill of the U.S. Navy came.|So did I.|Then we left.",
        "1. Open it.|2. Close it (gently.)|Done... or not?|Yes…|Good.",
        "« Viens ici ! »|Il vient.|« Non ! » dit-elle.",
        "Τι κάνεις;|Καλά.",
        "तो आला।|ती गेली.|هل أنت هنا؟|نعم.",
        "ის მოვიდა.|ჩვენ წავედით.",
        "it rains.|we stay in.",
    ],
)
def test_rules_find_sentence_boundaries(delimited):
    assert get_texts(segment_string(delimited.replace("|", " "), "prose")) == delimited.split("|")


def test_full_width_terminators_split_and_unspaced_text_warns_once(caplog):
    assert get_texts(segment_string("他说：“好。”我走了。“是吗？”", "prose")) == [
        "他说：“好。”",
        "我走了。",
        "“是吗？”",
    ]
    segment_string("我" * 20 + "\n" + "你" * 20)
    assert caplog.text.count("train a segmenter") == 1


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        (WRAPPED, "prose"),
        (f"{STORY}\n{STORY}\n", "paragraphs"),
        ("\n".join(SENTENCES * 2), "text"),
        ("\n\n".join(SENTENCES * 2), "text"),
    ],
)
def test_each_detected_layout_gives_the_same_sentences(text, layout):
    assert assign_line_layouts(StringIO(text), "auto", None)[0] == layout
    assert get_texts(segment_string(text)) == SENTENCES * 2


def test_unpunctuated_lines_are_not_joined():
    lines = [sentence.lower().strip(".?") for sentence in SENTENCES[3:] + SENTENCES[:1]] * 3
    assert get_texts(segment_string("\n".join(lines))) == lines


def test_captions_of_similar_length_are_not_joined():
    lines = ["A man rides a brown horse on the beach", "Two dogs play with a ball in the park"] * 3
    assert get_texts(segment_string("\n".join(lines))) == lines


def test_paragraph_after_headings_is_split():
    assert get_texts(segment_string(f"Otters\n\nby Ann Hill\n\n{STORY}\n"))[2:] == SENTENCES


def test_detected_layout_that_breaks_line_alignment_warns(tmp_path, caplog):
    (tmp_path / "story.en.txt").write_text(STORY)
    (tmp_path / "other.fr.txt").write_text(STORY)
    read_sentences(tmp_path / "story.en.txt", "auto", Pipeline())
    assert "line alignment" not in caplog.text
    (tmp_path / "story.fr.txt").write_text(STORY)
    read_sentences(tmp_path / "story.en.txt", "auto", Pipeline())
    assert "line alignment with story.fr.txt" in caplog.text


def test_space_separated_conllu_is_rejected(tmp_path):
    (tmp_path / "a.txt").write_text("# text = Oui\n1 Oui oui INTJ _ _ 0 root _ _\n\n")
    with pytest.raises(InputError, match=r"line 2: .*tab"):
        [*read_sentences(tmp_path / "a.txt", "auto", Pipeline())]


def test_very_long_tokens_are_preserved_or_rejected():
    for text in ("A." * 10_000 + "A", "🇫🇷" * 20_000):
        assert "".join(Pipeline().tokenize_line(text).forms) == text
    with pytest.raises(InputError, match="combining marks"):
        segment_string("a" + "\u0301\u0323" * 400_000)


def test_wrapped_text_after_single_lines_is_joined(caplog):
    sentences = segment_string("They did.\n" * 300 + WRAPPED * 5)
    assert get_texts(sentences) == ["They did."] * 300 + SENTENCES * 10
    assert len({sentence.get_comment("sent_id") for sentence in sentences}) == 360
    assert "resembles --format prose" in caplog.text


def test_paragraph_starts_have_newpar():
    delimited = ["# newpar" in sentence.comments for sentence in segment_string(WRAPPED)]
    assert delimited == ([True] + [False] * 5) * 2


@given(
    st.lists(st.sampled_from(PIECES), max_size=40).map("".join),
    st.sampled_from(["auto", "text", "tokens", "paragraphs", "prose"]),
)
def test_segmentation_is_lossless(text, layout):
    if layout == "auto":
        try:
            reject_table(StringIO(text, newline=None), None)
        except InputError:
            reject()
    assert_lossless(text, segment_string(text, layout))


def test_udpipe_reconstructs_text_from_misc():
    udpipe = pytest.importorskip("ufal.udpipe")
    text = f" \t{WRAPPED.replace('the ', 'the  ')}\n"
    conllu = "".join(map(format_sentence, segment_string(text, "prose")))
    reader, writer = udpipe.InputFormat.newConlluInputFormat(), udpipe.OutputFormat
    reader.setText(conllu)
    restored = ""
    while reader.nextSentence(sentence := udpipe.Sentence()):
        restored += writer.newOutputFormat("plaintext").writeSentence(sentence)
    assert restored == text


def test_bom_crlf_and_nfd_do_not_change_output():
    text = WRAPPED.replace("e", "é")
    windows_text = "\ufeff" + unicodedata.normalize("NFD", text).replace("\n", "\r\n")
    assert segment_string(windows_text) == segment_string(text)


def test_long_paragraph_is_segmented_incrementally(monkeypatch):
    text = textwrap.fill(" ".join([STORY] * 20), 60)
    expected = segment_string(text, "prose")
    monkeypatch.setattr(offsets, "WINDOW_CHARACTERS", 200)
    monkeypatch.setattr("udgraft.text.pipeline.INPUT_SAMPLE_CHARACTERS", 200)
    assert segment_string(text, "prose") == expected
    lines = iter(StringIO(text))
    next(Pipeline().segment_text(lines, "prose"))
    assert len([*lines]) > 50


def test_unpunctuated_prose_is_split_at_max_tokens(caplog):
    lengths = [len(s.words) for s in segment_string("and so on\n" * 200, "prose")]
    assert lengths == [MAX_SENTENCE_TOKENS, 600 - MAX_SENTENCE_TOKENS]
    assert "has no sentence boundary" in caplog.text


def test_parallel_side_preserves_blank_lines(tmp_path):
    text = f"\n{STORY}\n\n\n{STORY}\n"
    (tmp_path / "a.txt").write_text(text)
    write_conllu(tmp_path / "a.conllu", segment_string(text, "text"))
    for name in ("a.txt", "a.conllu"):
        side = read_parallel_side(tmp_path / name, "auto")
        assert [s and s.get_comment("text") for s in side] == [None, STORY, None, None, STORY]


def test_punkt_excludes_line_final_words_from_abbreviations(tmp_path):
    pytest.importorskip("nltk")
    raw = tmp_path / "raw.txt"
    lines = ["We met insp. Hill by the river today.", "The otter in the water ah.", *SENTENCES]
    raw.write_text("\n".join(lines * 30))
    Pipeline.train(PipelineSettings(segmenter="punkt"), raw=[raw]).save(tmp_path / "pipeline")
    expected = ["We met insp. Cruz ah.", "They did."]
    assert (
        get_texts(segment_string(" ".join(expected), "prose", Pipeline.load(tmp_path / "pipeline")))
        == expected
    )
    assert len(segment_string(" ".join(expected), "prose")) == 3


def test_thai_tokenization_does_not_write_to_home_directory(tmp_path):
    pytest.importorskip("pythainlp")
    program = (
        "from udgraft.text.pipeline import *; print(*Pipeline().tokenize_line('ผมชอบแมว2ตัว').forms)"
    )
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHAINLP")}
    environment |= {"HOME": str(tmp_path), "PYTHONUTF8": "1"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment)
    assert output.decode().split() == ["ผม", "ชอบ", "แมว", "2", "ตัว"]
    assert not any(tmp_path.iterdir())


def test_missing_library_error_names_the_package(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "nltk.tokenize.punkt", None)
    (tmp_path / "raw.txt").write_text(STORY)
    with pytest.raises(InputError, match="pip install nltk"):
        Pipeline.train(PipelineSettings(segmenter="punkt"), raw=[tmp_path / "raw.txt"])


def test_raw_text_of_every_language_is_segmented_losslessly_into_valid_ud(real_data, tmp_path):
    """Segment every 400th line, as lines and as wrapped paragraphs, and validate the result."""
    files, all_sentences = sorted((real_data / "raw").glob("*.txt")), []
    assert files
    for path in files:
        lines = path.read_text("utf-8").split("\n")[:-1:400]
        lines = [line for line in lines if "\ufffd" not in line]
        paragraphs = (" ".join(lines[i : i + 5]) for i in range(0, len(lines), 5))
        prose = "\n\n".join(textwrap.fill(p, 72, break_long_words=False) for p in paragraphs)
        for text, layout in (("\n".join(lines), "text"), (prose, "prose")):
            assert_lossless(text, sentences := segment_string(text, layout))
            all_sentences += sentences
    for number, sentence in enumerate(all_sentences):
        sentence.comments = [
            re.sub("sent_id = .*", f"sent_id = {number}", c) for c in sentence.comments
        ]
        set_tree(sentence, [0] + [1] * (len(sentence.words) - 1), ["dep"] * len(sentence.words))
        for word in sentence.words:
            word.upos = "X"
    write_conllu(tmp_path / "all.conllu", all_sentences)
    assert_valid_ud(tmp_path / "all.conllu")


@pytest.mark.parametrize("separator", ["", "\n"], ids=["adjacent", "blank line"])
@pytest.mark.parametrize("wrapped_count", [120, 295, 320, 700])
@pytest.mark.parametrize(
    "template",
    [
        "the otter number {} swims home",
        "Ann saw {} otters",
        "A man rides horse {} along the beach while the sun goes down",
        "line {} is much longer than the margin of the wrapped text and it still has no full stop",
    ],
)
def test_unpunctuated_lines_next_to_wrapped_text_are_sentences(template, wrapped_count, separator):
    story_count = wrapped_count // 5
    wrapped = textwrap.fill(" ".join([STORY] * story_count), 60)
    lines = [template.format(number) for number in range(60)]
    text = f"{wrapped}\n{separator}" + "\n".join(lines) + f"\n{separator}{wrapped}\n"
    sentences = segment_string(text)
    assert get_texts(sentences) == SENTENCES * story_count + lines + SENTENCES * story_count
    assert_lossless(text, sentences)


def test_long_paragraphs_after_single_lines_are_split():
    text = "They did.\n" * 300 + f"{STORY}\n" * 30
    assert get_texts(segment_string(text)) == ["They did."] * 300 + SENTENCES * 30


@pytest.mark.parametrize(
    "table",
    [
        "ID,FORM,UPOS\n1,Oui,INTJ\n2,!,PUNCT\n",
        'id,text\n1,"Yes, they did."\n2,They swam.\n',
        "form;tag\nOui;INTJ\nnon;INTJ\n",
        "They\tPRON\ndid\tVERB\n\nYes\tINTJ\n",
        "They did.\tIls l'ont fait.\nYes.\tOui.\nNo.\tNon.\n",
    ],
)
def test_table_is_rejected_unless_a_layout_is_specified(table, tmp_path):
    (path := tmp_path / "input.txt").write_text(table)
    with pytest.raises(InputError, match="line 1: expected raw text, but found a table"):
        [*read_sentences(path, "auto", Pipeline())]
    with pytest.raises(InputError, match="table"):
        read_parallel_side(path, "auto")
    with pytest.raises(InputError, match="table"):
        Pipeline.train(PipelineSettings(segmenter="punkt"), raw=[path])
    assert [*read_sentences(path, "text", Pipeline())]


@pytest.mark.parametrize("line", ["1\tThey did.", "Yes, they did.", "It cost 1,000 pounds."])
def test_numbered_lines_and_commas_are_not_a_table(line):
    assert len(segment_string(f"{line}\n" * 5)) == 5


@pytest.mark.parametrize("suffix", ["", ".txt"])
@pytest.mark.parametrize(
    ("name", "first_form"),
    [("header-row.tsv", "Tumakbo"), ("conllu_plus.conllup", "Mtoto"), ("x.conllx", "He")],
)
def test_conllu_variants_are_not_read_as_raw_text(name, first_form, suffix, tmp_path):
    (path := tmp_path / f"{name}{suffix}").write_bytes((INPUTS / "safety" / name).read_bytes())
    assert next(read_sentences(path, "auto", Pipeline())).forms[0] == first_form
