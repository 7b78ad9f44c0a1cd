import random
import re
import unicodedata
from dataclasses import replace

import pytest

from support import INPUTS, assert_input_error, assert_valid_ud, make_sentence, run_udgraft
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.sentence import Sentence
from udgraft.treebank.validation import find_problems


def make_paragraph(heads, *comments, text=None):
    paragraph = make_sentence(text or " ".join(f"w{i}" for i in range(len(heads))), heads)
    for word in paragraph.words:
        word.upos, word.deprel = "NOUN", {0: "root", None: "_"}.get(word.head, "nmod")
    paragraph.comments = list(comments)
    return paragraph


def run_separate(directory, paragraphs, *options):
    source, trees, aside = (directory / f"{name}.conllu" for name in ("in", "out", "out-aside"))
    trees.unlink(missing_ok=True)
    aside.unlink(missing_ok=True)
    write_conllu(source, paragraphs)
    result = run_udgraft("treebank", "separate", source, "-o", trees, *options)
    assert result.exit_code == 0, result.stderr
    assert not list(find_problems(trees))
    return list(read_conllu(trees)), list(read_conllu(aside)) if aside.exists() else []


def concatenate_sentences(sentences):
    """Return one paragraph with the rows of `sentences`, shifting IDs and heads."""
    rows, offset = [], 0
    for sentence in sentences:

        def shift_id(match, offset=offset):
            return str(int(match[0]) + offset)

        for row in sentence.rows:
            ids = re.sub(r"(?<![.\d])\d+", shift_id, row.id)
            deps = re.sub(r"(?<![^|])(?!0:)\d+", shift_id, row.deps)
            rows.append(replace(row, id=ids, head=row.head and row.head + offset, deps=deps))
        offset += len(sentence.words)
    return Sentence(rows)


@pytest.mark.parametrize("name", ["multiword_tokens", "empty_nodes", "spaces_in_forms"])
def test_separation_restores_concatenated_trees(tmp_path, name):
    originals = list(read_conllu(INPUTS / f"{name}.conllu")) * 2
    trees, aside = run_separate(tmp_path, [concatenate_sentences(originals)])
    assert ([tree.rows for tree in trees], aside) == ([tree.rows for tree in originals], [])
    assert [t.get_comment("text") for t in trees] == [t.get_comment("text") for t in originals]


def test_separation_restores_real_treebank(tmp_path, real_data):
    originals = list(read_conllu(real_data / "ud/UD_Thai-TUD/th_tud-ud-dev.conllu"))
    trees, _ = run_separate(
        tmp_path, [concatenate_sentences(originals[i : i + 5]) for i in range(0, 362, 5)]
    )
    assert [tree.rows for tree in trees] == [tree.rows for tree in originals]


@pytest.mark.parametrize(
    ("heads", "change", "reason"),
    [
        ([None], {}, "single word"),
        ([4, 3], {}, "cycle: words 1, 2"),
        ([0, 0, 3, 4], {}, "several roots: words 1, 2"),
        ([0, 3], {"deprel": "root"}, "several roots: words 1, 2"),
        ([0, None, 3], {}, "incomplete: no HEAD for word 2; no DEPREL for word 2"),
        ([0, 3], {"upos": "_"}, "incomplete: no UPOS for word 2"),
        ([0, 3], {"upos": "Noun"}, "invalid: word 2: UPOS 'Noun' is not a universal tag"),
        ([4, 0], {"deprel": "obj"}, "invalid: word 2 has HEAD 0, but DEPREL 'obj'"),
        ([4, 99], {}, "invalid: sentence p-2: HEAD is 99, but there are 2 words"),
    ],
)
def test_rejected_segment_records_reason(tmp_path, heads, change, reason):
    paragraph = make_paragraph([2, 0, *heads], "# sent_id = p")
    paragraph.rows[-1] = replace(paragraph.rows[-1], **change)
    (tree,), (segment,) = run_separate(tmp_path, [paragraph])
    assert (tree.get_comment("sent_id"), segment.get_comment("set_aside")) == ("p-1", reason)
    assert segment.get_comment("set_aside_from") == f"{tmp_path / 'in.conllu'}, line 4"


def test_all_arcs_are_preserved_and_trees_are_valid(tmp_path):
    generator, paragraphs = random.Random(0), []
    for number in range(400):
        size = generator.randint(1, 9)
        heads = [
            generator.choice([0, 0, 0, None, i - 1, i - 1, i + 1, i - 2])
            for i in range(1, size + 1)
        ]
        comments = [
            c for c in ("# newdoc", "# newpar", "# sent_id = a b/c/d") if generator.random() < 0.3
        ]
        text = " ".join(f"{number}.{i}" for i in range(size))
        paragraphs.append(make_paragraph([h and max(h, 0) for h in heads], *comments, text=text))
        for word in paragraphs[-1].words:
            word.misc = generator.choice(["_", "SpaceAfter=No", "SpaceAfter=Yes"])

    def list_arcs(sentences):
        return sorted(
            (w.form, w.deprel, dict(enumerate(s.forms, 1)).get(w.head, str(w.head)))
            for s in sentences
            for w in s.words
        )

    trees, aside = run_separate(tmp_path, paragraphs)
    assert min(len(trees), len(aside)) > 100
    assert list_arcs(trees + aside) == list_arcs(paragraphs)
    assert_valid_ud(tmp_path / "out.conllu")
    assert run_separate(tmp_path, trees) == (trees, [])


def test_spacing_comes_from_the_text_and_comments_are_kept(tmp_path):
    comments = "# newdoc id = d", "# genre = news", "# text_en = all of it", "# text = x é+b c  d"
    paragraph = make_paragraph([None, 3, 0, 3, 0, 5], *comments, text="x é + b c d")
    paragraph.rows[1].form = unicodedata.normalize("NFD", "é")
    (first, second), _ = run_separate(tmp_path, [paragraph])
    shared = ["# genre = news", "# paragraph_text_en = all of it"]
    assert first.comments == ["# newdoc id = d", *shared, "# sent_id = in-1-2", "# text = é+b"]
    assert second.comments == [*shared, "# sent_id = in-1-3", "# text = c d"]
    (tree,), _ = run_separate(
        tmp_path, [make_paragraph([0, 1], "# text = teh cat", text="the cat")]
    )
    assert (tree.get_comment("text"), tree.get_comment("paragraph_text")) == ("the cat", "teh cat")


def test_parallel_ids_stay_valid_without_their_neighbours(tmp_path):
    ids = ["set/1/alt1", "set/1/alt2", "set/2", "set/2"]
    paragraph = [
        make_paragraph([0, 1] if i else [0], f"# parallel_id = {name}")
        for i, name in enumerate(ids)
    ]
    trees, _ = run_separate(tmp_path, paragraph)
    assert [tree.get_comment("paragraph_parallel_id") for tree in trees] == [ids[1], None, ids[3]]


def test_implied_roots_and_single_words_are_accepted_by_option(tmp_path):
    paragraph = [make_paragraph([None, 1, None, 5, None])]
    assert len(run_separate(tmp_path, paragraph)[0]) == 0
    assert len(run_separate(tmp_path, paragraph, "--implied-roots")[0]) == 2
    assert len(run_separate(tmp_path, paragraph, "--implied-roots", "--keep-single-words")[0]) == 3


def test_corrected_aside_file_is_preserved_and_can_be_separated(tmp_path):
    _, (segment,) = run_separate(tmp_path, [make_paragraph([0, None, 1], "# sent_id = p")])
    source, trees, aside = (tmp_path / f"{name}.conllu" for name in ("in", "new", "out-aside"))
    segment.rows[1].head, segment.rows[1].deprel = 1, "obj"
    write_conllu(aside, [segment])
    result = run_udgraft("treebank", "separate", source, "-o", trees, "--aside", aside)
    assert_input_error(result, "may be corrections")
    assert not trees.exists()
    run_udgraft("treebank", "separate", aside, "-o", trees)
    assert next(read_conllu(trees)).comments == ["# sent_id = p", "# text = w0 w1 w2"]
    again = run_udgraft("treebank", "separate", INPUTS / "multiword_tokens.conllu", "-o", trees)
    assert_input_error(again, "new.conllu: exists with other contents")
    assert_input_error(
        run_udgraft("treebank", "separate", source, "-o", source), "is also an input"
    )
    assert_input_error(
        run_udgraft("treebank", "separate", INPUTS / "empty.txt", "-o", trees), "no para"
    )
    assert run_udgraft("treebank", "separate", source).exit_code == 2
