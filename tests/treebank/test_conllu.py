import gzip
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import INPUTS
from udgraft.errors import InputError
from udgraft.io.logging import logger
from udgraft.treebank.conllu import format_sentence, parse_conllu, read_conllu, write_conllu
from udgraft.treebank.sentence import Row, Sentence, get_surface_tokens

WELL_FORMED = [
    "zero_subwords", "over_512_subwords", "giant_token", "multiword_tokens",
    "multiword_tokens_lost", "empty_nodes", "spaces_in_forms", "hash_underscore_forms",
    "comments_and_misc", "unannotated", "partial_annotation", "several_roots", "cycle_no_root",
]  # fmt: skip


def read_input(name):
    return list(read_conllu(INPUTS / f"{name}.conllu"))


def format_row(id_, head="_"):
    return f"{id_}\tform\t_\t_\t_\t_\t{head}\t_\t_\t_\n"


def round_trip_file(path):
    return "".join(map(format_sentence, read_conllu(path))).encode()


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(logger, "warning", lambda pattern, text: messages.append(pattern % text))
    return messages


@pytest.mark.parametrize("name", WELL_FORMED)
def test_well_formed_file_round_trips(name, warnings):
    path = INPUTS / f"{name}.conllu"
    assert round_trip_file(path) == path.read_bytes()
    assert warnings == []


def test_real_treebanks_round_trip(real_data):
    paths = sorted(real_data.glob("ud/*/*.conllu"))
    assert paths
    assert [path.name for path in paths if round_trip_file(path) != path.read_bytes()] == []


@pytest.mark.parametrize(
    ("name", "lengths"),
    [("empty_nodes", [8, 3]), ("spaces_in_forms", [4, 5, 5]), ("multiword_tokens", [9, 4, 5])],
)
def test_words_exclude_ranges_and_empty_nodes(name, lengths):
    assert [len(sentence.words) for sentence in read_input(name)] == lengths


def test_multiword_token_replaces_its_words_in_surface_tokens():
    assert [token.form for token in get_surface_tokens(read_input("multiword_tokens")[1])] == [
        "Tráemelo",
        ".",
    ]


def test_invisible_and_special_characters_are_valid_forms():
    invisible = [form for sentence in read_input("zero_subwords") for form in sentence.forms]
    assert len(invisible) == 16
    assert "\ufeff" in invisible
    special = {form for sentence in read_input("hash_underscore_forms") for form in sentence.forms}
    assert special >= {"#", "_", "|", "=", '"', "None", "NaN"}


def test_missing_head_is_read_as_none():
    assert [word.head for word in read_input("partial_annotation")[0].words] == [2, 0, None, None]


@pytest.mark.parametrize(
    ("name", "fragments"),
    [
        ("extra_blank_lines", ["line 7, 15"]),
        ("missing_final_blank_line", ["line 12", "truncated"]),
        ("bom_crlf", ["byte-order mark", "CRLF"]),
    ],
)
def test_recoverable_format_errors_are_repaired_with_warning(name, fragments, warnings):
    path = INPUTS / f"{name}.conllu"
    blocks = path.read_text("utf-8-sig").split("\n\n")[:2]
    assert round_trip_file(path).decode() == "".join(f"{block.strip()}\n\n" for block in blocks)
    assert [fragment for fragment in fragments if fragment not in " ".join(warnings)] == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("wrong_column_count", "line 10: 9 tab-separated columns, not 10"),
        ("not_utf8", "line 8: byte 0xE2 is not valid UTF-8"),
    ],
)
def test_corrupt_file_is_rejected_without_output(name, message, tmp_path):
    with pytest.raises(InputError, match=f"{name}.conllu, {message}"):
        write_conllu(tmp_path / "copy.conllu", read_conllu(INPUTS / f"{name}.conllu"))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("lines", "line_number", "message"),
    [
        ([format_row(1), format_row(3)], 2, "expected 2"),
        ([format_row(1), format_row(2), format_row(1)], 3, "expected 3"),
        ([format_row(1), format_row("2.1")], 2, "expected 2"),
        ([format_row(1, head=-1)], 1, "not a word ID"),
        ([format_row(1, head="01")], 1, "not a word ID"),
        ([format_row(1, head="")], 1, "HEAD is empty"),
        ([format_row(1), "# late\n"], 2, "a comment among the words"),
        (["# only a comment\n"], 1, "without words"),
        ([format_row(1), format_row("1-2"), format_row(2)], 2, "is invalid after word"),
        (
            [format_row("1-2"), format_row(1), format_row("2-3"), format_row(2), format_row(3)],
            3,
            "is invalid after word",
        ),
        ([format_row("1-2"), format_row(1)], 1, "exceeds the last word"),
    ],
)
def test_invalid_rows_are_rejected_with_line_number(lines, line_number, message):
    with pytest.raises(InputError, match=message) as raised:
        list(parse_conllu([*lines, "\n"]))
    assert raised.value.line == line_number


@pytest.mark.parametrize(
    ("suffix", "decompress"), [("gz", gzip.decompress), ("xz", lzma.decompress)]
)
def test_compressed_files_round_trip_and_reject_truncation(suffix, decompress, tmp_path):
    path = tmp_path / f"copy.conllu.{suffix}"
    assert write_conllu(path, read_input("multiword_tokens")) == 3
    assert decompress(path.read_bytes()) == (INPUTS / "multiword_tokens.conllu").read_bytes()
    assert list(read_conllu(path)) == read_input("multiword_tokens")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot be decompressed"):
        list(read_conllu(path))


# U+0085 and U+2028 end a line for `str.splitlines`, but not in CoNLL-U.
characters = st.characters(codec="utf-8", exclude_characters="\t\n\r")
cells = st.text(characters | st.sampled_from("#_ \x85\u2028\ufeff"), min_size=1, max_size=4)


@st.composite
def generate_sentences(draw):
    ids = []
    for first in range(1, 2 * draw(st.integers(1, 2)), 2):
        ids += [f"{first}-{first + 1}"] * draw(st.booleans()) + [str(first), str(first + 1)]
        ids += [f"{first + 1}.1"] * draw(st.booleans())
    heads = st.none() | st.integers(0, 2000)
    rows = [Row(id_, draw(cells), head=draw(heads), misc=draw(cells)) for id_ in ids]
    return Sentence(rows, [f"#{text}" for text in draw(st.lists(cells, max_size=2))])


@given(sentences=st.lists(generate_sentences(), max_size=2))
def test_generated_sentences_round_trip(tmp_path_factory, sentences):
    path = tmp_path_factory.getbasetemp() / "generated.conllu"
    write_conllu(path, sentences)
    assert list(read_conllu(path)) == sentences


@pytest.mark.parametrize("name", ["plus.conllup", "header-row.tsv"])
def test_columns_are_read_by_their_header(name):
    sentences = list(read_conllu(INPUTS / "safety" / name))
    assert sentences == list(read_conllu(INPUTS / "safety" / "gold.conllu"))
    assert sentences[0].get_line_number(sentences[0].rows[0]) == 4


def test_missing_plus_columns_are_blank_and_extra_ones_are_reported(warnings):
    (sentence,) = read_conllu(INPUTS / "safety" / "conllu_plus.conllup")
    assert sentence.rows[0] == Row("1", "Mtoto", upos="NOUN", head=2, deprel="nsubj")
    lines = ["# global.columns = ID PARSEME:MWE HEAD FORM", "1\t*\t-1\tword", ""]
    assert next(parse_conllu(lines, lenient=True)).rows == [Row("1", "word")]
    assert "PARSEME:MWE" in warnings[0]
    with pytest.raises(InputError, match="2 tab-separated columns, but the header has 4"):
        next(parse_conllu([lines[0], "1\tword", ""]))


@pytest.mark.parametrize("name", ["xl-full.conllu", "xl-nocomment.conllu"])
@pytest.mark.parametrize("has_last_line", [True, False])
def test_spreadsheet_export_is_read_as_the_clean_file(name, has_last_line):
    lines = (INPUTS / "safety" / name).read_text().splitlines()
    (sentence,) = parse_conllu(lines if has_last_line else lines[:-1])
    assert sentence.forms == ["Il", "dit", '"', "oui", '"', ",", "1,5", "fois", "."]
    assert [word.lemma for word in sentence.words][4:7] == ['"', ",", "1,5"]
    assert sentence.comments in ([], ["# sent_id = 1", '# text = Il dit "oui", 1,5 fois.'])


def test_quoted_form_in_a_clean_file_keeps_its_quotes():
    (sentence,) = parse_conllu([format_row(1).replace("form", '"Prince"'), "\n"])
    assert sentence.forms == ['"Prince"']
