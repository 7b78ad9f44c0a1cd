"""Extraction of text and code examples from the manual's Markdown pages."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])

_CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_code_blocks(page, language=None):
    blocks = _CODE_BLOCK_PATTERN.findall(page.read_text("utf-8"))
    return [code for block_language, code in blocks if language in (None, block_language)]


def read_prose(page):
    return _CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))


def split_command_lines(code):
    """Return the argument list of each shell command in `code`."""
    return [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]


def read_section(page, anchor):
    """Return the text under the heading with the GitHub-style `anchor`, or None if it is absent."""
    if not anchor:
        return read_prose(page)
    _, *titles_and_bodies = re.split(r"^#+ (.*)$", read_prose(page), flags=re.MULTILINE)
    anchors = (
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles_and_bodies[::2]
    )
    return dict(zip(anchors, titles_and_bodies[1::2], strict=True)).get(anchor)
