import unicodedata

import pytest

from support import INPUTS, assert_input_error, run_udgraft
from udgraft.rules import find_bundled_or_user_file
from udgraft.treebank.conllu import parse_conllu
from udgraft.treebank.retagging import TagMap, Tags

PAIRS = [
    ("Bumili", "VBTS_VBAF"), ("si", "DTP"), ("José", "NNP"), ("ng", "CCB"), ("1/2", "CDB"),
    ("kotseng", "NNC_CCP"), ("luma", "JJD"), (".", "PMP"),
]  # fmt: skip
TAGGED_TEXTS = [
    " ".join(f"<{tag} {word}>" for word, tag in PAIRS),
    " ".join(f"{word}/{tag}" for word, tag in PAIRS),
    "\n".join(f"{word}\t{tag}" for word, tag in PAIRS),
]


@pytest.fixture
def run_retag(tmp_path):
    def run_retag(text, *options, mapping=None):
        (tmp_path / "corpus.txt").write_bytes(text.encode())
        if mapping is not None:
            (tmp_path / "map.tsv").write_bytes(mapping)
        name = "mgnn" if mapping is None else tmp_path / "map.tsv"
        return run_udgraft("treebank", "retag", tmp_path / "corpus.txt", "--map", name, *options)

    return run_retag


def parse_words(result):
    assert result.exit_code == 0, result.stderr
    return [
        word for sentence in parse_conllu(result.stdout.splitlines()) for word in sentence.words
    ]


@pytest.mark.parametrize("text", TAGGED_TEXTS)
def test_all_input_formats_give_identical_output(run_retag, text):
    result = run_retag(text)
    assert (
        " ".join(word.upos for word in parse_words(result))
        == "VERB ADP PROPN ADP NUM NOUN ADJ PUNCT"
    )
    assert [(word.form, word.xpos) for word in parse_words(result)] == PAIRS
    assert [word.feats for word in parse_words(result)[:2]] == ["Aspect=Perf|Voice=Act", "Case=Nom"]
    assert {word.head for word in parse_words(result)} == {None}
    unnormalized = (
        "\ufeff\n" + unicodedata.normalize("NFD", text).replace("\n", "\r\n") + "\r\n\r\n"
    )
    assert run_retag(unnormalized).stdout == result.stdout == run_retag(TAGGED_TEXTS[0]).stdout


def test_split_option_separates_clitics(run_retag):
    pytest.importorskip("pyfoma")
    result = run_retag(
        "SNT.7 <PRI_CCP Isang> <NNC_LM kotse'y> <NNP San Juan>", "--split", "tagalog"
    )
    assert [f"{word.form}/{word.upos}" for word in parse_words(result)] == [
        "Isa/NUM", "-ng/PART", "kotse/NOUN", "'y/PART", "San Juan/PROPN"
    ]  # fmt: skip
    assert "# source_id = SNT.7\n1-2\tIsang\t" in result.stdout


def test_unmapped_tags_are_listed_and_not_guessed(run_retag):
    result = run_retag("aso\tNNC\nx\tNNC_ZZ\n\ny\tNNC_ZZ\nz\tNNCX\n", "--no-features")
    assert [word.upos for word in parse_words(result)] == ["NOUN", "_", "_", "_"]
    frequent, rare = result.stderr.splitlines()[-2:]
    assert frequent.split()[:2] == ["2", "NNC_ZZ"]
    assert frequent.endswith("corpus.txt, line 2: x")
    assert rare.endswith("line 5: z")


def test_conllu_keeps_its_trees(run_retag):
    text = "1\tdogs\tdog\tN\t_\tCase=Nom\t2\tnsubj\t_\t_\n2\tbark\t_\tN\tV\t_\t0\troot\t_\t_\n\n"
    mapping = b"N\tNOUN\tNumber=Plur\nV\tVERB\n"
    dogs, bark = parse_words(run_retag(text, mapping=mapping))
    assert (dogs.upos, dogs.xpos, dogs.feats, dogs.head) == ("NOUN", "N", "Case=Nom|Number=Plur", 2)
    assert bark.upos == "VERB"
    assert parse_words(run_retag(text, "--from", "upos", mapping=mapping))[1].upos == "NOUN"


@pytest.mark.parametrize(
    "contents",
    [
        b'# Penn\nNN\tNOUN\tNumber=Sing\n#\tSYM\n"\tPUNCT\n,\tPUNCT\n',
        b"\xef\xbb\xbfTag\tUPOS\t\r\nnn \tnoun\tNumber=Sing\t\r\n\t\r\n"
        b'#\tSYM\r\n""""\tPUNCT\r\n,\tPUNCT',
        b'NN\tNOUN\tNumber=Sing\r#\tSYM\r""""\tPUNCT\r","\tPUNCT\r',
        b'NN;NOUN;Number=Sing\n#;SYM;\n"""";PUNCT;\n,;PUNCT;\n',
        b'from,to,\nNN,NOUN,Number=Sing\n#,SYM,\n"""",PUNCT,\n",",PUNCT,\n',
        b'Tags of my corpus\nVersion 2\n\nNN\tNOUN\tNumber=Sing\n#\tSYM\n"\tPUNCT\n,\tPUNCT\n',
        b'Penn Tags;;\ntag;upos;\nNN;NOUN;Number=Sing\n#;SYM;\n"""";PUNCT;\n,;PUNCT;\n',
        b'tag,upos,feats,notes\nNN,NOUN,Number=Sing,a noun\n#,SYM\n"""",PUNCT\n",",PUNCT,,comma\n',
        b'NN   NOUN  Number=Sing\n#  SYM\n"  PUNCT\n,  PUNCT\n',
    ],
)
def test_tag_map_reads_delimiter_and_quoting_variants(tmp_path, contents):
    (tmp_path / "map").write_bytes(contents)
    mapping = TagMap(tmp_path / "map")
    assert mapping.convert_tag("NN", "dog") == [Tags("NOUN", "Number=Sing")]
    assert [mapping.convert_tag(tag, tag)[0].upos for tag in '#",'] == ["SYM", "PUNCT", "PUNCT"]


def test_concatenated_files_get_unique_sentence_ids(run_retag, tmp_path):
    text = "# sent_id = a\n1\taso\t_\t_\tNNC\t_\t0\troot\t_\t_\n\n"
    lines = run_retag(text, tmp_path / "corpus.txt").stdout.splitlines()
    assert [sentence.get_comment("sent_id") for sentence in parse_conllu(lines)] == ["a", "a~2"]


def test_title_row_in_tag_map_is_skipped(run_retag):
    result = run_retag("pusa/NN", mapping=(INPUTS / "safety" / "title-map.tsv").read_bytes())
    assert [(word.form, word.upos) for word in parse_words(result)] == [("pusa", "NOUN")]


def test_edited_output_is_replaced_only_with_overwrite(run_retag, tmp_path):
    output = tmp_path / "out.conllu"
    assert [run_retag("aso/NNC", "-o", output).exit_code for _ in range(2)] == [0, 0]
    output.write_text("corrections")
    assert_input_error(run_retag("aso/NNC", "-o", output), "--overwrite")
    assert output.read_text() == "corrections"
    assert run_retag("aso/NNC", "-o", output, "--overwrite").exit_code == 0


def test_tag_may_end_in_comma(run_retag):
    assert parse_words(run_retag(",/$,", mapping=b"NN NOUN\n$, PUNCT\n"))[0].upos == "PUNCT"


@pytest.mark.parametrize(
    ("text", "mapping", "phrases"),
    [
        ("a/N", b"N\tNOUN\nV\tVERBS", ["map.tsv, line 2", "not a universal tag"]),
        ("a/N", b"V\tVERBS\nN\tNOUN", ["map.tsv, line 1", "'VERBS' is not a universal tag"]),
        ("a/N", b"N\tNOUN\nN\tVERB", ["line 2", "conflicting mapping at line 1"]),
        ("a/N", b"N\tNOUN\tplural", ["line 1", "Name=Value"]),
        ("a/N", b"N NOUN Case=Nom Number=Sing", ["line 1", "'Number=Sing' is in the words column"]),
        ("a/N", b"N\tNOUN\t_\ta, b", ["line 1", "separate words by spaces"]),
        ("a/N", "N\tNOUN".encode("utf-16"), ["line 1", "save the file as UTF-8"]),
        ("a/N", b"", ["maps no tags"]),
        ("a/N", b"V\tVERB", ["none of the tags (N)"]),
        ("a/NNC\nb/NNC c", None, ["corpus.txt, line 2", "'c'"]),
        ("<NNC a> b <NNC c>", None, ["line 1", "<TAG word>"]),
        ("a\tNNC\nb\n", None, ["line 2", "a tab"]),
        ("", None, ["no tagged words"]),
    ],
)
def test_invalid_input_is_rejected_without_output(run_retag, tmp_path, text, mapping, phrases):
    assert_input_error(run_retag(text, "-o", tmp_path / "out.conllu", mapping=mapping), *phrases)
    assert not (tmp_path / "out.conllu").exists()


def test_mgnn_covers_the_tags_of_its_corpus(real_data):
    mapping = TagMap(find_bundled_or_user_file("mgnn", ".tsv"))
    tags = (real_data / "tagalog-mgnn" / "tags.tsv").read_text().split()[::2]
    assert len(tags) > 100
    assert [tag for tag in tags if not mapping.convert_tag(tag, "salita")] == []
