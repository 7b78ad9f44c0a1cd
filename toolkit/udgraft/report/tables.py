"""The table model, and its renderers for plain text, terminals, CSV and LaTeX."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple, TextIO

from udgraft.io.logging import escape_control_characters

MINUS = "−"
MAX_LATEX_WIDTH = 104  # characters
MAX_LATEX_FLOAT_ROWS = 40

_COLUMN_GAP = 2
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    # At the start of a row, LaTeX would parse these as options of the preceding line break.
    | {character: "{" + character + "}" for character in "[*"}
    | {
        "\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}",
        "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}",
        MINUS: "$-$", "±": r"$\pm$", "≤": r"$\leq$", "†": r"$\dagger$", "‡": r"$\ddagger$",
        "▲": r"$\blacktriangle$", "△": r"$\vartriangle$",
        "▼": r"$\blacktriangledown$", "▽": r"$\triangledown$",
    }
)  # fmt: skip


@dataclass(frozen=True)
class Cell:
    text: str = ""
    number: float | None = None  # The unrounded value; it makes the column right-aligned.
    standard_deviation: float | None = None
    mark: str = ""  # a significance symbol
    is_best: bool = False

    @property
    def deviation_text(self) -> str:
        return "" if self.standard_deviation is None else f"±{self.standard_deviation:.1f}"


CellValue = Cell | str | int | float | None


class Column(NamedTuple):
    heading: str
    group: str = ""  # a second-level heading that spans adjacent columns
    min_width: int = 0  # in text output


class Row(NamedTuple):
    cells: list[Cell]
    has_top_rule: bool = False


@dataclass(frozen=True)
class Table:
    name: str  # the stem of its CSV and LaTeX files
    title: str
    note: str
    columns: list[Column]
    rows: list[Row]
    key_column_count: int = 1  # The leading columns identify a row.
    is_collapsed: bool = False  # in HTML

    def get_column_cells(self, index: int) -> list[Cell]:
        return [row.cells[index] for row in self.rows]

    @cached_property
    def numeric_columns(self) -> set[int]:
        return {i for row in self.rows for i, c in enumerate(row.cells) if c.number is not None}

    @cached_property
    def marked_columns(self) -> set[int]:
        return {i for row in self.rows for i, cell in enumerate(row.cells) if cell.mark}

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Return each group heading with its column count, or `[]` if no column has a group."""
        names = [column.group for column in self.columns]
        return [(name, len(list(run))) for name, run in groupby(names)] if any(names) else []

    @property
    def group_starts(self) -> list[int]:
        return list(accumulate(span for _, span in self.groups))

    def split_columns(self, max_width: int) -> Iterator[Table]:
        """Yield tables of at most about `max_width` characters that repeat the key columns."""
        widths = [self._estimate_width(index) for index in range(len(self.columns))]
        keys = range(self.key_column_count)
        indices: list[int] = []
        for index in range(self.key_column_count, len(self.columns)):
            if indices and sum(widths[i] for i in [*keys, *indices, index]) > max_width:
                yield self._select_columns([*keys, *indices])
                indices = []
            indices.append(index)
        yield self._select_columns([*keys, *indices])

    def _estimate_width(self, index: int) -> int:
        texts = [cell.text + cell.deviation_text + " " for cell in self.get_column_cells(index)]
        return _COLUMN_GAP + max(map(len, [self.columns[index].heading, *texts]))

    def _select_columns(self, indices: Sequence[int]) -> Table:
        rows = [row._replace(cells=[row.cells[i] for i in indices]) for row in self.rows]
        return replace(self, columns=[self.columns[i] for i in indices], rows=rows)


def format_number(number: float, format_spec: str = "+z.1f") -> str:
    """Format `number` with a typographic minus sign."""
    return format(number, format_spec).replace("-", MINUS)


def make_number_cell(number: float | None, format_spec: str = "z.1f") -> Cell:
    return Cell() if number is None else Cell(format_number(number, format_spec), number)


def _convert_to_cell(value: CellValue) -> Cell:
    if isinstance(value, Cell):
        return value
    if value is None or isinstance(value, str):
        return Cell(value or "")
    return Cell(format(value, ".2f" if isinstance(value, float) else ","), value)


def build_table(
    name: str,
    title: str,
    note: str,
    headings: Iterable[str | Column],
    rows: Iterable[Iterable[CellValue]],
    is_collapsed: bool = False,
) -> Table:
    """Build a table from plain values: an int gets thousands separators, a float two decimals."""
    columns = [Column(heading) if isinstance(heading, str) else heading for heading in headings]
    body = [Row(list(map(_convert_to_cell, row))) for row in rows]
    return Table(name, title, note, columns, body, is_collapsed=is_collapsed)


def print_table(
    headings: Sequence[str | Column] | None, rows: Iterable[Sequence[CellValue]]
) -> None:
    """Print `rows` to standard output, without a header row if `headings` is None."""
    rows = list(rows)
    if headings := headings or [""] * max(map(len, rows), default=0):
        print_blocks([build_table("", "", "", headings, rows)], sys.stdout)


def print_blocks(blocks: Iterable[Table | str], file: TextIO) -> None:
    """Print tables, with their titles and notes, and verbatim lines of text.

    Tables are fitted to the width of a terminal. In any other `file`, each row is one line.
    """
    for index, block in enumerate(blocks):
        if isinstance(block, str):
            print(block, file=file)
            continue
        if index and block.title:
            print(file=file)
        if file.isatty():
            _print_to_terminal(block, file)
        else:
            lines = [escape_control_characters(block.title), *_format_text_lines(block), block.note]
            file.writelines(f"{line}\n" for line in lines if line)
    file.flush()


def _format_cell_texts(table: Table, mark_padding: str) -> list[list[str]]:
    """Return the text of each cell. `mark_padding` keeps digits aligned in columns with marks."""
    return [
        [
            escape_control_characters(cell.text)
            + cell.deviation_text
            + (cell.mark or mark_padding * (index in table.marked_columns))
            for index, cell in enumerate(row.cells)
        ]
        for row in table.rows
    ]


def _measure_width(text: str) -> int:
    """Return the number of terminal cells that `text` occupies. ASCII needs no import of Rich."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _format_text_lines(table: Table) -> Iterator[str]:
    rows = [[escape_control_characters(column.heading) for column in table.columns]]
    rows += _format_cell_texts(table, " ")
    widths = [
        max(column.min_width, *map(_measure_width, texts))
        for column, *texts in zip(table.columns, *rows, strict=True)
    ]
    for row in rows:
        padded = []
        for index, (text, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - _measure_width(text))
            padded.append(padding + text if index in table.numeric_columns else text + padding)
        yield (" " * _COLUMN_GAP).join(padded).rstrip()


def _print_to_terminal(table: Table, file: TextIO) -> None:
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    console = Console(file=file, markup=False, highlight=False, emoji=False)
    if table.title:
        console.print(escape_control_characters(table.title), style="bold")
    # Text wraps within its cell, but numbers cannot, so their columns continue in another table.
    subtables = table.split_columns(console.width) if len(table.numeric_columns) > 1 else [table]
    for subtable_index, subtable in enumerate(subtables):
        has_header = any(column.heading for column in subtable.columns)
        rendered = RichTable(box=None, show_header=has_header, pad_edge=False)
        for index, column in enumerate(subtable.columns):
            rendered.add_column(
                Text(escape_control_characters(column.heading)),
                justify="right" if index in subtable.numeric_columns else "left",
                overflow="fold",
                min_width=column.min_width,
            )
        # Rich strips trailing spaces, but not no-break spaces.
        for row, texts in zip(subtable.rows, _format_cell_texts(subtable, "\u00a0"), strict=True):
            styles = ("bold" if cell.is_best else "" for cell in row.cells)
            rendered.add_row(*map(Text, texts, styles, strict=True))
        if subtable_index:
            console.print()
        console.print(rendered)
    if table.note:
        console.print(table.note, style="dim")


def format_csv(table: Table) -> str:
    """Return `table` as CSV, with separate columns for standard deviations and marks."""
    columns: list[list[str]] = []
    for index, column in enumerate(table.columns):
        heading = _escape_formula(": ".join(filter(None, [column.group, column.heading])))
        cells = table.get_column_cells(index)
        values = (
            _escape_formula(cell.text) if cell.number is None else _format_csv_number(cell.number)
            for cell in cells
        )
        columns.append([heading, *values])
        if any(deviations := [_format_csv_number(cell.standard_deviation) for cell in cells]):
            columns.append([f"{heading} (sd)", *deviations])
        if index in table.marked_columns:
            columns.append([f"{heading} (mark)", *(cell.mark for cell in cells)])
    document = io.StringIO()
    csv.writer(document, lineterminator="\n").writerows(zip(*columns, strict=True))
    return document.getvalue()


def _format_csv_number(number: float | None) -> str:
    return "" if number is None else str(round(number, 4))


def _escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    text = _collapse_whitespace(text)
    return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text


def _collapse_whitespace(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()


def format_latex(table: Table) -> str:
    """Return `table` as LaTeX floats, or as `longtable`s if it has too many rows for a page."""
    lines = [r"% Needs \usepackage{amssymb,booktabs,longtable}"]
    for index, subtable in enumerate(table.split_columns(MAX_LATEX_WIDTH)):
        text = f"{table.title}, continued." if index else f"{table.title}. {table.note}"
        caption = rf"\caption{{{_escape_latex(text)}}}"
        layout = "".join("lr"[i in subtable.numeric_columns] for i in range(len(subtable.columns)))
        header, body = _format_latex_header(subtable), _format_latex_body(subtable)
        if len(subtable.rows) > MAX_LATEX_FLOAT_ROWS:
            lines += [rf"{{\small\begin{{longtable}}{{{layout}}}", caption + r" \\", *header]
            lines += [r"\endfirsthead", *header, r"\endhead", *body, r"\end{longtable}}"]
        else:
            lines += [r"\begin{table}[htbp]\centering\small", caption + r"\smallskip"]
            lines += [rf"\begin{{tabular}}{{{layout}}}", *header, *body, r"\end{tabular}"]
            lines += [r"\end{table}"]
    return "\n".join(lines) + "\n"


def _format_latex_header(table: Table) -> list[str]:
    groups = [rf"\multicolumn{{{n}}}{{c}}{{{_escape_latex(name)}}}" for name, n in table.groups]
    headings = [_escape_latex(column.heading) for column in table.columns]
    rows = [" & ".join(row) + r" \\" for row in (groups, headings) if row]
    return [r"\toprule", *rows, r"\midrule"]


def _format_latex_body(table: Table) -> list[str]:
    lines: list[str] = []
    for row in table.rows:
        if row.has_top_rule and lines:
            lines.append(r"\midrule")
        lines.append(" & ".join(map(_format_latex_cell, row.cells)) + r" \\")
    return [*lines, r"\bottomrule"]


def _format_latex_cell(cell: Cell) -> str:
    text = rf"\textbf{{{_escape_latex(cell.text)}}}" if cell.is_best else _escape_latex(cell.text)
    if cell.deviation_text:
        text += rf"{{\scriptsize {_escape_latex(cell.deviation_text)}}}"
    if cell.mark:  # \rlap gives the mark zero width, so that digits stay aligned.
        text += rf"\rlap{{\textsuperscript{{{_escape_latex(cell.mark)}}}}}"
    return text


def _escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _collapse_whitespace(text).translate(_LATEX_ESCAPES))
