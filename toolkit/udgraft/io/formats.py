"""Recognition of the office and markup formats that only `udgraft import` reads."""

import re
from pathlib import Path

IMPORT_HINT = "convert it with `udgraft import FILE --lang CODE --data DIR`"

SPREADSHEET, DOCX, TABLE = "spreadsheet", "Word document", "delimited table"
TMX, USFM, TOOLBOX = "TMX file", "USFM file", "Toolbox file"
FLEX, ELAN, LIFT = "FLEx text", "ELAN file", "LIFT dictionary"

OFFICE_FORMAT_BY_SUFFIX = {".docx": DOCX} | dict.fromkeys(
    (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), SPREADSHEET
)
FORMAT_BY_SUFFIX = OFFICE_FORMAT_BY_SUFFIX | {
    ".csv": TABLE, ".tsv": TABLE, ".tab": TABLE, ".tmx": TMX, ".usfm": USFM, ".flextext": FLEX,
    ".eaf": ELAN, ".lift": LIFT,
}  # fmt: skip
HEAD_CHARACTERS = 8192

_XML_FORMAT_BY_ROOT = {"tmx": TMX, "document": FLEX, "ANNOTATION_DOCUMENT": ELAN, "lift": LIFT}
_XML_ROOT = re.compile(r"(?:\s*<[?!][^>]*>)*\s*<(\w+)[\s>]")
_MARKER = re.compile(r"^\\(\w+)(?=[\s@])", re.MULTILINE)
_BOOK_ID = re.compile(r"^\\id\s+[A-Z1-4][A-Z0-9]{2}\b", re.MULTILINE)


def detect_markup_format(head: str) -> str | None:
    """Return the markup format of a file that starts with `head`, or None for other text."""
    head = head[:HEAD_CHARACTERS].replace("\r", "\n").lstrip("\ufeff \t\n")
    if root := _XML_ROOT.match(head):
        name = _XML_FORMAT_BY_ROOT.get(root[1])
        return None if name == FLEX and "<interlinear-text" not in head else name
    markers = _MARKER.findall(head)
    if not (head.startswith("\\") and len(markers) > 1):
        return None
    # Toolbox texts use `\id` too, and a long introduction can precede a book's first chapter.
    is_book = _BOOK_ID.search(head) and {"_sh", "tx", "ref", "lx"}.isdisjoint(markers)
    return USFM if is_book or ("c" in markers and "\\v " in head) else TOOLBOX


def detect_file_format(path: Path) -> str | None:
    """Return the format of the regular file `path`, by its suffix or else by its first bytes."""
    if name := FORMAT_BY_SUFFIX.get(path.suffix.lower()):
        return name
    with path.open("rb") as file:
        return detect_markup_format(file.read(HEAD_CHARACTERS).decode(errors="replace"))


def describe_unread_format(name: str) -> str:
    """Return the error message for a file in the format `name` where plain text is expected."""
    return f"is not plain text ({name}); {IMPORT_HINT}"
