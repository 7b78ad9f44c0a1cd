"""Spreadsheets, read by calamine, and Word documents, read by mammoth."""

from pathlib import Path
from typing import Any

from udgraft.errors import InputError
from udgraft.importing.contents import Contents, ImportOptions
from udgraft.importing.sources import check_archive, translate_parse_errors
from udgraft.importing.tables import Table, add_tables
from udgraft.io.formats import DOCX, SPREADSHEET
from udgraft.io.logging import format_count

MAX_MARGIN_COLUMNS = 26
MAX_DOCUMENT_MEGABYTES = 64  # mammoth's tree takes about 40 times the size of the XML.


def read_spreadsheet(path: Path, options: ImportOptions) -> Contents:
    """Return the contents of the visible sheets of an Excel or OpenDocument workbook."""
    contents, tables = Contents(path, SPREADSHEET), []
    check_archive(path)
    with translate_parse_errors(path, SPREADSHEET), path.open("rb") as file:
        from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

        workbook = CalamineWorkbook.from_filelike(file)
        for sheet in workbook.sheets_metadata:
            name = f"sheet {sheet.name!r}"
            if sheet.visible != SheetVisibleEnum.Visible:
                contents.notes.append(f"{name} is not used: it is hidden")
            elif sheet.typ == SheetTypeEnum.WorkSheet:
                cells = workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
                # Empty columns are restored, so that `--field text=2` is column B.
                margin = [""] * min((cells.start or (0, 0))[1], MAX_MARGIN_COLUMNS)
                rows = [[*margin, *map(_format_cell, row)] for row in cells.to_python()]
                tables.append(Table(name, rows))
    add_tables(contents, tables, options)
    return contents


def read_word_document(path: Path, options: ImportOptions) -> Contents:
    """Return the tables of a DOCX file if it has bilingual ones, and else its paragraphs.

    Tracked changes are accepted. Notes, comments, headers and tables of contents are omitted.
    """
    check_archive(path, MAX_DOCUMENT_MEGABYTES)
    paragraphs: list[str] = []
    tables: list[Table] = []
    with translate_parse_errors(path, DOCX), path.open("rb") as file:
        from mammoth import documents, docx

        for block in docx.read(file).value.children:
            rows = [
                [_extract_text(cell) for cell in row.children]
                for row in (block.children if isinstance(block, documents.Table) else ())
            ]
            if any(len(row) > 1 for row in rows):
                tables.append(Table(f"table {len(tables) + 1}", rows))
            else:
                paragraphs += _extract_text(block).split("\n")
    contents = Contents(path, DOCX)
    paragraphs = [*filter(str.strip, paragraphs)]
    table_length = sum(len(cell) for table in tables for row in table.rows for cell in row)
    # The prose around a bilingual table is as likely to be in either language.
    if table_length > sum(map(len, paragraphs)) or options.roles:
        add_tables(contents, tables, options)
        if paragraphs:
            count = format_count(len(paragraphs), "paragraph")
            contents.notes.append(f"skipped {count} outside the tables")
        return contents
    for paragraph in paragraphs:
        contents.add_text(paragraph)
    try:
        add_tables(contents, tables, options)
    except InputError as error:
        contents.notes.append(f"its tables are not used: {error.cause}")
    return contents


def _format_cell(value: object) -> str:
    """Return `value` as it was typed: a whole number has no `.0`, and `true` is a word."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _extract_text(element: Any) -> str:
    """Return the text under a mammoth element, with a line break after each paragraph."""
    from mammoth import documents

    if isinstance(element, documents.Text):
        return element.value
    if isinstance(element, documents.Tab | documents.Break):
        return " "
    is_paragraph = isinstance(element, documents.Paragraph)
    if getattr(element, "is_strikethrough", False) or (
        is_paragraph and (element.style_name or "").lower().startswith("toc ")
    ):
        return ""
    return "".join(map(_extract_text, getattr(element, "children", ()))) + "\n" * is_paragraph
