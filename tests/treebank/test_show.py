"""Tests of `udgraft treebank show`, which decode its drawings as trees."""

import os
import pty
import random
import re
import subprocess
from xml.etree import ElementTree

import pytest

from support import INPUTS, assert_input_error, build_udgraft_command, make_sentence, run_udgraft
from udgraft.evaluation.segments import diff_sentences
from udgraft.report.html import lay_out_analyses, lay_out_sentence
from udgraft.report.trees import format_tree_lines
from udgraft.treebank.conllu import write_conllu

SVG = "{http://www.w3.org/2000/svg}"


def run_show(*arguments, **options):
    return run_udgraft("treebank", "show", *arguments, **options)


def write_sentences(path, *sentences):
    for number, sentence in enumerate(sentences, 1):
        sentence.comments = [f"# sent_id = s{number}"]
    write_conllu(path, sentences)
    return path


@pytest.fixture
def file_pair(tmp_path):
    first = [make_sentence(text, [2, 0, 2]) for text in ("a b c", "d e f", "g hi j", "k l m")]
    second = [sentence.copy() for sentence in first]
    second[1].rows[2].head, second[1].rows[0].upos = 1, "X"
    second[2] = make_sentence("g h i j", [2, 0, 2, 2])
    first[3].rows[0].deprel, second[3].rows[0].deprel = "nmod", "nmod:poss"
    return write_sentences(tmp_path / "a.conllu", *first), write_sentences(
        tmp_path / "b.conllu", *second
    )


def list_shown_numbers(*arguments):
    return [int(n) for n in re.findall(r"^Sentence (\d+)", run_show(*arguments).stdout, re.M)]


def decode_head(lines, word):
    """Return the head ID or the marker that the box-drawing `lines` encode for `word`."""
    start = re.search("[╭├╰●?↻][─┬┼┴]*►", lines[word]).start()
    shape = lines[word][start]
    if shape in "●?↻":
        return shape
    for step, end in ((1, "╰┴"), (-1, "╭┬")):
        index = word
        while lines[index][start] not in end:
            index += step
            if lines[index][start] in "┬┼┴":
                return index + 1
    return None


def test_terminal_drawing_encodes_arbitrary_heads():
    rng = random.Random(0)
    for _ in range(500):
        size = rng.randint(1, 9)
        heads = rng.choices([None, *range(size + 2)], k=size)
        sentence = make_sentence("w " * size, heads)
        lines = list(format_tree_lines(diff_sentences(sentence)))
        for word, head in enumerate(heads):
            drawn = decode_head(lines, word)
            if drawn == "↻":
                ancestors = [head]
                for _ in heads:
                    ancestors.append(heads[ancestors[-1] - 1])
                assert min(ancestors) == word + 1
            else:
                assert drawn == ("?" if head is None or head > size else head or "●")
        arcs = lay_out_sentence(sentence).arcs
        for number, (arc, head) in enumerate(zip(arcs, heads, strict=True), 1):
            assert arc.has_invalid_head == (head is None or head > size or head == number)
            assert arc.head_x == (arcs[head - 1].x if head and not arc.has_invalid_head else None)


def test_form_width_does_not_affect_column_alignment():
    forms = ["漢字", "ọ̀rọ̀", "שלום", "ที่"]
    lines = list(format_tree_lines(diff_sentences(make_sentence(" ".join(forms), [2, 0, 2, 3]))))
    assert len({len(line.removesuffix(form)) for line, form in zip(lines, forms, strict=True)}) == 1


def test_a_right_to_left_sentence_is_drawn_from_the_right():
    [drawing] = lay_out_analyses(diff_sentences(make_sentence("הוא בא .", [2, 0, 2])))
    assert drawing.arcs[0].x > drawing.arcs[1].x > drawing.arcs[2].x


def test_options_select_sentences(file_pair):
    assert list_shown_numbers(file_pair[0]) == [1, 2, 3, 4]
    assert list_shown_numbers(file_pair[0], "-n", "1,3-99") == [1, 3, 4]
    assert list_shown_numbers(file_pair[0], "--id", "s4", "-n", 2) == [2, 4]
    assert list_shown_numbers(*file_pair, "--differing") == [2, 3, 4]
    assert list_shown_numbers(*file_pair, "--differing", "--ignore-subtypes") == [2, 3]


def test_differences_are_starred_without_colour(file_pair):
    text = run_show(*file_pair, "-n", "2-3").stdout
    stars = {line[-2:].strip(): re.findall(r"(\S+)\*", line) for line in text.splitlines()[1:]}
    assert [stars[form] for form in "def"] == [["_", "X"], [], ["2", "1"]]
    assert [stars[form] for form in ("g", "hi", "h", "i")] == [["2", "2"], ["2"], ["2"], ["3"]]
    assert "\x1b" not in text


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_terminal_output_is_coloured_unless_no_color_is_set(file_pair, no_colour):
    reader, terminal = pty.openpty()
    command = build_udgraft_command("treebank", "show", *file_pair, "-n", 2)
    subprocess.run(command, stdout=terminal, env=os.environ | {"NO_COLOR": no_colour}, check=True)
    assert (b"\x1b[" in os.read(reader, 4096)) != bool(no_colour)
    os.close(reader)
    os.close(terminal)


def test_svg_marks_each_difference_type(file_pair, tmp_path):
    run_show(*file_pair, "-n", "2-4", "-o", tmp_path / "x.svg")
    marked = [
        (element.tag.removeprefix(SVG), element.text.strip() if element.text else "")
        for element in ElementTree.parse(tmp_path / "x.svg").iter()
        if "differs" in element.get("class", "")
    ]
    assert sorted(text for _, text in marked if text) == ["1 X*", "1 _*", "nmod*", "nmod:poss*"]
    assert marked.count(("rect", "")) == 3
    assert marked.count(("g", "")) == 6


def test_sentences_that_are_split_differently_are_drawn_together(tmp_path):
    split = write_sentences(
        tmp_path / "a.conllu", make_sentence("a", [0]), make_sentence("b c", [0, 1])
    )
    joined = write_sentences(tmp_path / "b.conllu", make_sentence("a b c", [0, 1, 2]))
    lines = run_show(split, joined, "-n", 2).stdout.splitlines()
    assert "Sentences 1-2 (s1, s2)" in lines
    assert [line[-1] for line in lines if "►" in line and "*" in line] == ["b"]


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("multiword_tokens", "au"),
        ("empty_nodes", "(growing)"),
        ("cycle_no_root", "in a cycle"),
        ("several_roots", "several roots"),
        ("partial_annotation", "?"),
    ],
)
def test_edge_case_files_are_drawn_in_every_format(tmp_path, name, phrase):
    for output in ("x.txt", "x.html", "x.SVG"):
        assert run_show(*[INPUTS / f"{name}.conllu"] * 2, "-o", tmp_path / output).exit_code == 0
        assert phrase in (tmp_path / output).read_text()


def test_markup_and_control_characters_are_escaped(tmp_path):
    sentence = make_sentence("<script> \x1b[2J\u202e", [0, 1])
    sentence.rows[1].deprel = sentence.rows[1].upos = "<script>\x07"
    sentence.comments = ["# sent_id = <script>\x07"]
    write_conllu(tmp_path / "a.conllu", [sentence])
    for output in (tmp_path / "x.txt", tmp_path / "x.html", tmp_path / "x.svg"):
        run_show(tmp_path / "a.conllu", "-o", output)
        text = output.read_text()
        assert r"\x1b[2J\u202e" in text
        assert not set(text) & set("\x1b\x07\u202e")
        assert ("<script>" in text) == (output.suffix == ".txt")
    assert "<script>" in [text.text for text in ElementTree.parse(output).iter(f"{SVG}text")]


def test_invalid_input_is_rejected_without_output(file_pair, tmp_path):
    page = tmp_path / "x.html"
    long = write_sentences(tmp_path / "long.conllu", make_sentence("a " * 2001))
    assert_input_error(run_show(file_pair[0], "-n", 5, "-o", page), "no sentence 5")
    assert_input_error(run_show(file_pair[0], "--id", "s9", "-o", page), "'s9'")
    assert_input_error(run_show(file_pair[0], long, "-o", page), "the text differs")
    assert_input_error(run_show(long, "-o", page), "the limit is 2,000")
    assert_input_error(run_show(INPUTS / "empty.txt", "-o", page), "no sentences")
    assert not page.exists()
    assert_input_error(run_show(file_pair[0].rename(page), "-o", page), "also an input")
    for invalid_options in (
        ["-n", "0"],
        ["-n", "3-2"],
        ["--differing"],
        ["-o", tmp_path / "x.png"],
    ):
        assert run_show(file_pair[1], *invalid_options).exit_code == 2
