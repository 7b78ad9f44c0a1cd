from support import INPUTS, assert_input_error
from udgraft.projection.corpora import read_rows
from udgraft.text.reading import read_parallel_side

SOURCES = INPUTS / "sources"
MARK = [
    "Bidu tal-Evanġelju ta' Ġesù Kristu, Bin Alla.",
    "Kif hemm miktub fil-ktieb tal-profeta Isaija.",
]
RANGE_FILES = [SOURCES / "verse_range.sw.txt", SOURCES / "verse_range.en.txt"]
RANGE_ROW = [
    "Mwalimu alienda mjini, na watoto wakamfuata.",
    "The teacher went to the town. The children followed him.",
]
MARK_FIRST_EBIBLE_LINE = 24_285  # as in eBible's vref.txt


def test_usfm_sample_has_two_verses_without_the_footnote(run_import):
    imported = run_import(SOURCES / "mark.usfm")
    assert imported.lines == MARK
    assert "MRK 1:1 to MRK 1:2" in imported.result.stdout


def test_bibles_are_paired_by_reference(run_import):
    english = r"""\id MAT
\c 1 \p \v 1 The book of the genealogy.
\id MRK
\mt Mark
\c 1
\s1 A heading
\p \v 2 As \w it|strong="G1"\w* is\x - \xo 1:2 \xt Mal 3:1\x*
\q1 \wj written\wj*.\f + \ft Never closed
\v 3 The voice.
"""
    imported = run_import(SOURCES / "mark.usfm", "--translation", ("web.SFM", english))
    assert (imported.lines, imported.pairs) == (MARK, [(MARK[1], "en", "As it is written.")])


def test_verse_ranges_are_joined_and_other_numberings_are_not_paired(run_import):
    book = "\\id PSA\n\\c 1\n\\p\n{}\n\\c 3\n\\p\n\\v 1 {}\n\\v {} {}\n".format
    maltese = book("\\v 1-2 A b. \\v 3 C. \\v 4 D. \\v 5-6 E f.", "Titlu.", 9, "Tmiem.")
    english = book("\\v 1 One. \\v 2-3 Two. \\v 4 Four. \\v 5 Five.", "Lord.", 8, "End.")
    imported = run_import(("a.mt.usfm", maltese), ("a.en.usfm", english))
    assert imported.pairs == [("A b. C.", "en", "One. Two."), ("D.", "en", "Four.")]
    assert "1 chapter left unpaired" in imported.result.stdout


def test_no_verse_is_lost_silently(run_import):
    book = "\\id MRK\n\\c 1\n\\p\n\\v{}1 Bidu.\n\\v 2 Kif.\n".format
    assert_input_error(run_import(("a.usfm", book(""))).result, "1 of its 2")
    assert run_import(("a.usfm", book("\xa0"))).lines == ["Bidu.", "Kif."]


def test_two_versions_of_a_book_name_the_option(run_import):
    other = ("web.usfm", "\\id MRK\n\\c 1\n\\p\n\\v 1 The beginning.\n")
    assert_input_error(run_import(SOURCES / "mark.usfm", other).result, "MRK 1:1", "--translation")


def test_usfm_is_paired_with_an_ebible_file(run_import):
    lines = [""] * 41_899
    lines[MARK_FIRST_EBIBLE_LINE - 2 : MARK_FIRST_EBIBLE_LINE + 1] = ["Amen.", "Both.", "<range>"]
    english = ("eng-web.txt", "\n".join(lines) + "\n")
    imported = run_import(SOURCES / "mark.usfm", "--translation", english)
    assert imported.pairs == [(" ".join(MARK), "en", "Both.")]


def test_range_marker_is_never_text(run_import):
    imported = run_import(*RANGE_FILES, lang="sw")
    assert [[text, translation] for text, _, translation in imported.pairs][1] == RANGE_ROW
    assert len(imported.pairs) == len(imported.lines) == 3
    assert [*read_rows(RANGE_FILES)][1:3] == [RANGE_ROW, ["", ""]]
    assert [*map(bool, read_parallel_side(RANGE_FILES[0], "auto"))] == [True, False, False, True]


def test_aligned_files_of_different_lengths_are_rejected(run_import):
    imported = run_import(RANGE_FILES[0], "--translation", ("x.txt", "It is one.\n"), lang="sw")
    assert_input_error(imported.result, "has 4 lines")
