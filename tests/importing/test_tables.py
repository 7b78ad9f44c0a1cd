import csv
import datetime
import gzip
import io
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import INPUTS, assert_input_error
from udgraft.importing.tables import split_delimited_text

SOURCES = INPUTS / "sources"
DOG, GIRL = "Il-kelb jiekol il-laħam.", "It-tifla qrat il-ktieb."
DOG_EN, GIRL_EN = "The dog eats the meat.", "The girl read the book."
PAIRS = [(DOG, "en", DOG_EN), (GIRL, "en", GIRL_EN)]
WORD_NAMESPACE = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def build_workbook(**sheets):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(file)
    return "book.xlsx", file.getvalue()


def build_document(body):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        xml = f'<document xmlns="{WORD_NAMESPACE}"><body>{body}</body></document>'
        archive.writestr("word/document.xml", xml)
    return "story.docx", file.getvalue()


def test_sample_tables_give_the_same_pairs(run_import):
    assert run_import(SOURCES / "pairs.xlsx").pairs == PAIRS[:1]  # It has only the first.
    imported = run_import(SOURCES / "pairs.tsv")
    assert (sorted(imported.pairs), sorted(imported.lines)) == (PAIRS, [DOG, GIRL])
    assert "2 sentence pairs (1 already present" in imported.result.stdout


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("swapped.tsv", f"{DOG_EN}\t{DOG}\n{GIRL_EN}\t{GIRL}"),
        ("excel.CSV", f"\ufeffEnglish;Maltese\r\n{DOG_EN};{DOG}\r\n{GIRL_EN};{GIRL}\r\n;\r\n"),
        ("sep.csv", f"sep=|\nmlt|eng\n{DOG}|{DOG_EN}\n{GIRL}|{GIRL_EN}\n"),
        ("extra.csv", f"id,no,en,Malti,notes\ns1,1,{DOG_EN},{DOG},ok\ns2,2,{GIRL_EN},{GIRL},\n"),
        ("title.csv", f"My corpus\n\nText (mt),Translation\n{DOG},{DOG_EN}\n{GIRL},{GIRL_EN}\n"),
        ("newline.csv", f'{DOG},"The dog\neats the meat."\n"{GIRL}",{GIRL_EN}\n'),
        ("tatoeba.txt", f"17\t{DOG}\t5\t{DOG_EN}\n18\t{GIRL}\t6\t{GIRL_EN}\n"),
        ("speaker.tsv", f"Ana\t{DOG}\t{DOG_EN}\nPawlu\t{GIRL}\t{GIRL_EN}\n"),
        ("sides.csv", f"Source text,Target text\n{DOG_EN},{DOG}\n{GIRL_EN},{GIRL}\n"),
        ("twice.tsv", f"mt\ten\n{DOG}\t{DOG_EN}\nmt\ten\n{GIRL}\t{GIRL_EN}\n"),
    ],
)
def test_table_variants_give_the_same_pairs(run_import, name, text):
    assert run_import((name, text)).pairs == PAIRS


def test_quotation_marks_in_a_tab_separated_file_are_text(run_import):
    text = f'mt\ten\n"Iva, ġej.\t"Yes, coming.\nIssa," qal.\tNow," he said.\n{DOG}\t{DOG_EN}\n'
    assert run_import(("a.tsv", text)).lines == ['"Iva, ġej.', 'Issa," qal.', DOG]


@pytest.mark.parametrize("ending", ["", "\nKelb.\n"])
def test_a_quotation_over_two_rows_does_not_merge_them(ending):
    text = f'mt\ten\n"Iva, ġej.\tYes, coming.\nIssa."\tNow.{ending}'
    rows = split_delimited_text(text, Path("a.tsv"), "\t")
    assert rows[1:3] == [['"Iva, ġej.', "Yes, coming."], ['Issa."', "Now."]]


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.text('a ,;"\t\n').map("a".__add__), min_size=2, max_size=2)),
    st.sampled_from(",;\t"),
)
def test_rows_written_by_the_csv_module_are_recovered(rows, delimiter):
    rows = [["mt", "en"], *rows]
    csv.writer(file := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    parsed = split_delimited_text(file.getvalue(), Path("a.csv"), delimiter)
    assert [*filter(any, parsed)] == rows


def test_ambiguous_columns_name_the_options(run_import):
    table = ("a.tsv", f"Koira syö lihaa.\t{DOG}\nTyttö luki kirjan.\t{GIRL}\n")
    assert_input_error(run_import(table).result, "which column is in Maltese", "--field text=")
    assert_input_error(run_import(table, "--field=text=2").result, "--translation-lang")
    assert_input_error(run_import(table, "--field=text=x").result, "has no field 'x'")
    imported = run_import(table, "--field=text=2", "--translation-lang=Finnish")
    assert imported.pairs[0] == (DOG, "fi", "Koira syö lihaa.")


@pytest.mark.parametrize(
    ("name", "contents", "phrase"),
    [
        ("a.csv", f"mt,en\n{DOG},Yes, it does.\n{GIRL},{GIRL_EN}\n", "line 2: 3 cells"),
        ("a.csv", f'mt,en\n"{DOG},{DOG_EN}\n{GIRL},{GIRL_EN}\n', "line 2: invalid quoting"),
        ("a.csv", f"cy,en\nMae ci yma.,{DOG_EN}\n", "which column is in Maltese"),
        ("a.csv", "mt,en\n", "has no text"),
        ("a.txt", f"{DOG}\t{DOG_EN}".encode("utf-16"), "--encoding"),
        ("a.xlsx", "mt,en\n", "not a valid spreadsheet"),
        ("a.docx", "", "not a valid Word document"),
        ("a.pdf", "%PDF-1.7", "cannot be imported"),
    ],
)
def test_invalid_input_is_one_line_and_writes_nothing(run_import, name, contents, phrase):
    imported = run_import(SOURCES / "pairs.tsv", (name, contents))
    assert_input_error(imported.result, name, phrase)
    assert not imported.lines


def test_encoding_option_reads_excel_unicode_text(run_import):
    contents = f"{DOG}\t{DOG_EN}\r\n{GIRL}\t{GIRL_EN}\r\n".encode("utf-16")
    assert run_import(("a.txt", contents), "--encoding=utf-16").pairs == PAIRS


def test_workbook_sheets_are_classified_separately(run_import):
    date = datetime.date(2024, 5, 1)
    workbook = build_workbook(
        notes=[["Collected in Gozo by the author."], ["Do not share it."]],
        hidden=[["mt", "en"], ["Sigriet kbir hemm.", "It is a secret."]],
        sentences=[[date, DOG, DOG_EN], [date, GIRL, GIRL_EN], [date, 12, 12]],
        words=[["POS", "English", "Maltese"], ["num", 2, "tnejn"], ["adj.", True, "veru"]],
    )
    imported = run_import(workbook)
    assert (imported.lines, imported.pairs) == ([DOG, GIRL], PAIRS)
    assert imported.entries == [("tnejn", "2", "num"), ("veru", "true", "adj.")]
    assert "sheet 'notes' is not used" in imported.result.stdout


def test_word_list_keeps_its_example_sentences_apart(run_import):
    text = f"word,gloss\nma,not\nkelb,dog; hound\n-a,FEM\n{DOG},{DOG_EN}\nMalti,Maltese\n"
    imported = run_import(("words.csv", text))
    assert [entry[0] for entry in imported.entries] == ["ma", "kelb", "Malti"]
    assert imported.pairs == PAIRS[:1]


def test_typed_word_list_is_a_lexicon(run_import):
    imported = run_import(("a.txt", "kelb - dog\nktieb - book\n"), "--field=text=1")
    assert imported.entries == [("kelb", "dog", ""), ("ktieb", "book", "")]


def test_every_translation_of_a_sparse_table_is_stored(run_import):
    text = f"mt,en,fr,it\n{DOG},{DOG_EN},Le chien mange.,\n{GIRL},{GIRL_EN},,\nIva.,,,Sì.\n"
    expected = [*PAIRS, (DOG, "fr", "Le chien mange."), ("Iva.", "it", "Sì.")]
    assert sorted(run_import(("a.csv", text)).pairs) == sorted(expected)


def test_document_accepts_tracked_changes_and_joins_runs(run_import):
    body = (
        "<p><r><t>Il-kelb ji</t></r><r><t>ekol</t><br/></r><del><r><delText>il-ħut</delText></r>"
        f"</del><ins><r><t>il-laħam.</t></r></ins></p><p/><p><r><t>{GIRL}</t></r></p>"
    )
    assert run_import(build_document(body)).lines == [DOG, GIRL]


def test_document_table_is_parallel_text_without_its_title(run_import):
    cell = "<tc><p><r><t>{}</t></r></p></tc>".format
    rows = "".join(f"<tr>{cell(text)}{cell(translation)}</tr>" for text, _, translation in PAIRS)
    imported = run_import(build_document(f"<p><r><t>Field notes</t></r></p><tbl>{rows}</tbl>"))
    assert (imported.lines, imported.pairs) == ([DOG, GIRL], PAIRS)


def test_archives_past_the_limit_are_refused(run_import, monkeypatch):
    monkeypatch.setattr("udgraft.importing.office.MAX_DOCUMENT_MEGABYTES", 1)
    monkeypatch.setattr("udgraft.importing.sources.MAX_UNPACKED_MEGABYTES", 1)
    for source in (build_document("<p/>" * 300_000), ("a.tmx.gz", gzip.compress(b" " * 2**21))):
        assert_input_error(run_import(source).result, "unpacks to over 1 MB")
