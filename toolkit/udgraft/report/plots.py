"""Reproducible export of matplotlib figures as inline SVG and as PDF, with font fallback."""

import io
import re
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, findSystemFonts, fontManager, get_font
from matplotlib.text import Text

from udgraft.io.files import write_atomically

_DEFAULT_FONT = "DejaVu Sans"  # bundled with matplotlib
_STYLE: Any = {
    "svg.hashsalt": "udgraft",  # makes element IDs deterministic
    "svg.fonttype": "none",  # The browser renders the text, so it is searchable in every script.
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "text.parse_math": False,
    "font.family": _DEFAULT_FONT,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_FONT_FAMILY_PATTERN = re.compile(r'(<text style="[^"]*?)font-family: [^;"]*;? ?')


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Replace the user's matplotlib settings with the report's style inside the block."""
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def render_svg(figure: Figure) -> str:
    """Return `figure` as an `<svg>` element that inherits the page's fonts and has no group IDs."""
    _set_fallback_fonts(figure)  # for text measurement only
    document = io.StringIO()
    metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(document, format="svg", metadata=metadata, transparent=True)
    svg = document.getvalue()
    svg = _FONT_FAMILY_PATTERN.sub(r"\1", svg[svg.index("<svg") :])
    return re.sub(r'<g id="[^"]*"', "<g", svg)


def write_pdf(path: Path, figure: Figure) -> None:
    _set_fallback_fonts(figure)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="pdf", metadata={"CreationDate": None})


def _set_fallback_fonts(figure: Figure) -> None:
    for artist in figure.findobj(Text):
        if not (text := artist.get_text()).isascii():
            artist.set_fontfamily(list(dict.fromkeys([_DEFAULT_FONT, *map(_find_font, text)])))


@cache
def _find_font(character: str) -> str:
    """Return the family name of an installed font that has a glyph for `character`."""
    # Prefer the font of the character's script: other fonts have only some of its glyphs.
    script = unicodedata.name(character, "Unnamed").split()[0].title()
    paths = sorted(_list_font_files(), key=lambda path: script not in Path(path).name)
    for path in [findfont(_DEFAULT_FONT), *paths]:
        with suppress(OSError, RuntimeError):  # FreeType cannot read or scale some fonts.
            if (font := get_font(path)).get_char_index(ord(character)):
                if font.family_name not in fontManager.get_font_names():
                    fontManager.addfont(path)
                return font.family_name
    return _DEFAULT_FONT


@cache
def _list_font_files() -> list[str]:
    """Return the system's font files, Noto Sans first. Matplotlib's font cache may be stale."""
    return sorted(findSystemFonts(), key=lambda p: ("NotoSans" not in p, "Regular" not in p, p))
