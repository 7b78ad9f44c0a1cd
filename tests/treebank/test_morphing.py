import random
from collections import Counter
from itertools import islice

import pytest

from support import INPUTS, assert_input_error, assert_valid_ud, run_udgraft
from udgraft.runs.recipe import MorphSettings
from udgraft.treebank.conllu import format_sentence, parse_conllu, read_conllu, write_conllu
from udgraft.treebank.morphing import generate_morphs
from udgraft.treebank.sentence import Row, Sentence, get_surface_tokens

ALL_MORPHS = MorphSettings(
    orders=["SOV", "SVO", "VSO", "VOS", "OSV", "OVS"], without_object=True, crop=True
)
TAGALOG = MorphSettings(orders=["VSO", "VOS", "SVO"], inversion_markers=["ay", "'y"])
TAGALOG_TREE = """
1 Bumili VERB 0 root; 2 si ADP 3 case; 3 Ana PROPN 1 nsubj; 4 ng ADP 7 case; 5-6 bagong;
5 bago ADJ 7 amod; 6 -ng PART 5 mark; 7 aklat~ NOUN 1 obj; 8 . PUNCT 7 punct
"""


def parse_tree(notation):
    """Return a sentence from rows of ID, form, UPOS, head and relation. `~` is SpaceAfter=No."""
    rows = []
    for number, form, *rest in map(str.split, notation.split(";")):
        row = Row(number, form.removesuffix("~"), misc="SpaceAfter=No" if "~" in form else "_")
        if rest:
            row.upos, row.head, row.deprel = rest[0], int(rest[1]), rest[2]
        rows.append(row)
    return Sentence(rows, ["# sent_id = s", "# text_en = stale"])


def generate_texts(sentence, settings, skip_counts=None):
    return [morph.get_comment("text") for morph in generate_morphs(sentence, settings, skip_counts)]


def test_default_settings_generate_no_morphs():
    assert not MorphSettings().is_enabled
    assert generate_morphs(parse_tree(TAGALOG_TREE), MorphSettings()) == []


def test_inversion_marker_is_inserted_and_removed():
    vos, svo = generate_morphs(parse_tree(TAGALOG_TREE), TAGALOG)
    assert vos.comments == [
        "# sent_id = s-VOS", "# text = Bumili ng bagong aklat si Ana.", "# synthetic = morph",
        "# morph_of = s",
    ]  # fmt: skip
    assert svo.get_comment("text") == "Si Ana ay bumili ng bagong aklat."
    assert [word.head for word in svo.words] == [2, 4, 4, 0, 8, 8, 6, 4, 4]
    assert generate_texts(svo, TAGALOG) == [
        "Bumili si Ana ng bagong aklat.",
        vos.get_comment("text"),
    ]


def test_cropping_keeps_one_argument_per_morph():
    assert generate_texts(parse_tree(TAGALOG_TREE), MorphSettings(crop=True)) == [
        "Bumili si Ana.", "Bumili ng bagong aklat."
    ]  # fmt: skip


def test_rotation_keeps_name_capitals_and_removes_stranded_commas():
    sentence = parse_tree("""
        1 Ana~ PROPN 7 nsubj; 2 , PUNCT 3 punct; 3 cook~ NOUN 1 appos; 4 , PUNCT 3 punct;
        5 has AUX 7 aux; 6 not PART 7 advmod; 7 seen VERB 0 root; 8 it~ PRON 7 obj;
        9 ! PUNCT 7 punct
    """)
    assert generate_texts(sentence, MorphSettings(orders=["OVS"])) == ["It has not seen Ana, cook!"]


def test_rotation_inserts_no_spaces_in_unspaced_script():
    sentence = parse_tree(
        "1 我~ PRON 2 nsubj; 2 吃~ VERB 0 root; 3 飯~ NOUN 2 obj; 4 。 PUNCT 2 punct"
    )
    assert generate_texts(sentence, MorphSettings(orders=["SOV"])) == ["我飯吃。"]


def test_skips_are_counted():
    skip_counts = Counter()
    joined = parse_tree(
        "1-2 Ako'y; 1 Ako PRON 3 nsubj; 2 'y PART 3 discourse; 3 kumain VERB 0 root"
    )
    assert generate_texts(joined, TAGALOG, skip_counts) == []
    assert (
        generate_texts(joined, TAGALOG.model_copy(update={"without_object": True}), skip_counts)
        == []
    )
    assert generate_texts(parse_tree("1 a; 2 b"), TAGALOG, skip_counts) == []
    assert skip_counts == {
        "not rotated: no single object": 1,
        "not rotated: a multiword token would be split": 1,
        "skipped: heads are missing": 1,
    }


def generate_sentence(generator, number):
    """Return a projective tree with an enhanced graph, empty nodes and a multiword token."""
    length = generator.randint(2, 10)
    words = [
        Row(str(index), f"w{index}", upos="X", misc=f"OriginalId={index}")
        for index in range(1, length + 1)
    ]

    def attach_span(span, head):
        while span:
            phrase_length = len(span) if not head else generator.randint(1, len(span))
            phrase, span = span[:phrase_length], span[phrase_length:]
            index = generator.randrange(len(phrase))
            word = phrase[index]
            relations = ["nsubj", "obj", "nsubj", "obj", "obl", "aux", "advmod", "punct"]
            word.head, word.deprel = head, generator.choice(relations) if head else "root"
            word.deps = f"{head}:{word.deprel}"
            if word.deprel == "punct":
                word.form = generator.choice(",.(")
            attach_span(phrase[:index], int(word.id))
            attach_span(phrase[index + 1 :], int(word.id))

    attach_span(words, 0)
    rows = [*words]
    anchor, orphan = generator.randint(0, length), generator.choice(words)
    rows.insert(anchor, Row(f"{anchor}.1", "gap", deps=orphan.deps))
    orphan.deps = f"{anchor}.1:dep"
    if (first := generator.randint(1, 2 * length)) < length:
        rows.insert(rows.index(words[first - 1]), Row(f"{first}-{first + 1}", "joined"))
    sentence = Sentence(rows, [f"# sent_id = {number}"])
    for token in get_surface_tokens(sentence):
        token.set_misc("SpaceAfter", generator.choice(["No", None, None]))
    return sentence


def test_morphs_of_random_trees_are_valid_and_keep_their_arcs(tmp_path):
    generator = random.Random(0)
    morphs = []
    for number in range(400):
        original = generate_sentence(generator, number)
        before = format_sentence(original)
        for morph in generate_morphs(original, ALL_MORPHS):
            original_ids = [0, *(int(word.get_misc("OriginalId")) for word in morph.words)]
            assert len(set(original_ids)) == len(original_ids)
            for word, old in zip(morph.words, original_ids[1:], strict=True):
                source = original.words[old - 1]
                assert (word.form, word.deprel) == (source.form, source.deprel)
                assert original_ids[word.head] == source.head or word.form == "."
            if "crop" not in morph.get_comment("sent_id"):
                assert {int(word.id) for word in original.words if word.form != ","} <= set(
                    original_ids
                )
            morphs.append(morph)
        morphs += generate_morphs(original, TAGALOG.model_copy(update={"orders": ["SOV"]}))[:1]
        morphs[-1].comments[0] += "+"
        assert format_sentence(original) == before
    assert len(morphs) > 500
    write_conllu(tmp_path / "morphs.conllu", morphs)
    assert_valid_ud(tmp_path / "morphs.conllu")


@pytest.mark.parametrize("name", ["English-EWT", "French-Sequoia"])
def test_morphs_of_real_treebanks_are_valid(real_data, tmp_path, name):
    sentences = read_conllu(next((real_data / "ud" / f"UD_{name}").glob("*-dev.conllu")))
    morphs = [
        morph for source in islice(sentences, 60) for morph in generate_morphs(source, ALL_MORPHS)
    ]
    assert write_conllu(tmp_path / "morphs.conllu", morphs) > 60
    assert_valid_ud(tmp_path / "morphs.conllu")


def test_command_writes_morphs_and_rejects_invalid_input(tmp_path):
    path = tmp_path / "tl.conllu"
    write_conllu(path, [parse_tree(TAGALOG_TREE)])
    result = run_udgraft("treebank", "morph", path, path, "--orders", "vos", "--with-originals")
    names = [
        sentence.get_comment("sent_id") for sentence in parse_conllu(result.stdout.splitlines())
    ]
    assert names == ["s", "s-VOS", "s~2", "s-VOS~2"]
    assert "2 morphs from 2 sentences" in result.stderr
    assert "--orders: " in run_udgraft("treebank", "morph", path, "--orders", "VVO").stderr
    assert run_udgraft("treebank", "morph", path).exit_code == 2
    assert_input_error(
        run_udgraft("treebank", "morph", path, "--crop", "-o", path), "also an input"
    )
    edited = tmp_path / "edited.conllu"
    edited.write_text("corrections")
    arguments = "treebank", "morph", path, "--crop", "-o", edited
    assert_input_error(run_udgraft(*arguments), "--overwrite")
    assert edited.read_text() == "corrections"
    assert run_udgraft(*arguments, "--overwrite").exit_code == 0
    cycle = INPUTS / "cycle_no_root.conllu"
    assert_input_error(run_udgraft("treebank", "morph", cycle, "--crop"), "line", "cycle")


def test_punct_is_rejected_as_inversion_relation():
    options = ["--orders=SVO", "--inversion-markers=:", "--inversion-relation=punct"]
    result = run_udgraft("treebank", "morph", INPUTS / "multiword_tokens.conllu", *options)
    assert_input_error(result, "inversion_relation must be a UD relation")
