"""`udgraft import`."""

import shlex
from pathlib import Path

import click

from udgraft.cli.options import OUTPUT_DIRECTORY
from udgraft.io.logging import escape_control_characters, log_warning
from udgraft.runs.defaults import DEFAULT_DATA

ROLES = ("text", "translation", "word", "morpheme", "gloss", "pos", "ignore")
EXISTING_PATH = click.Path(exists=True, path_type=Path)


def _parse_roles(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    roles = {}
    for role, _, name in (value.partition("=") for value in values):
        if role not in ROLES or not name:
            raise click.BadParameter(f"expected ROLE=NAME, with a role among {', '.join(ROLES)}")
        roles[name.strip().removeprefix("\\").casefold()] = role
    return roles


def _check_encoding(context: click.Context, option: click.Parameter, value: str) -> str:
    try:
        "a".encode(value)
    except LookupError:
        raise click.BadParameter(f"{value!r} is not a text encoding") from None
    return value


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=EXISTING_PATH)
@click.option("--lang", required=True, metavar="CODE", help="The language to be parsed.")
@click.option(
    "--data", type=OUTPUT_DIRECTORY, default=DEFAULT_DATA, help="The directory. Default: data/."
)
@click.option(
    "--translation",
    "translation_paths",
    type=EXISTING_PATH,
    multiple=True,
    help="A line-aligned translation, or another Bible's file or directory. Repeatable.",
)
@click.option("--translation-lang", metavar="CODE", help="Default: as the file says, if it does.")
@click.option(
    "--field",
    "roles",
    multiple=True,
    metavar="ROLE=NAME",
    callback=_parse_roles,
    help=f"Give a column (by heading or number), marker or tier a role: {', '.join(ROLES)}."
    " Repeatable.",
)
@click.option(
    "--encoding",
    default="utf-8",
    callback=_check_encoding,
    help="Of text files, as in utf-16 or cp1252. Default: utf-8.",
)
def import_files(
    files: tuple[Path, ...],
    lang: str,
    data: Path,
    translation_paths: tuple[Path, ...],
    translation_lang: str | None,
    roles: dict[str, str],
    encoding: str,
) -> None:
    """Add text, translations and word lists to a data directory.

    Reads TSV, CSV, spreadsheets, TMX, USFM, eBible, Toolbox, FLEx, ELAN, LIFT, DOCX and plain
    text. It adds only what the directory lacks, and changes no existing file.

    \b
    udgraft import stories.flextext dictionary.lift pairs.xlsx --lang mt
    udgraft import mt-bible/ --translation en-bible/ --lang mt
    """
    from udgraft.data.metalanguages import identify_metalanguage
    from udgraft.importing.contents import ImportOptions
    from udgraft.importing.readers import read_files
    from udgraft.importing.storage import store_contents
    from udgraft.text.corpora import list_raw_texts
    from udgraft.treebank.catalogue import Catalogue
    from udgraft.treebank.languages import resolve_language

    catalogue = Catalogue(data / "ud")
    language = catalogue.resolve_language(lang)
    translation_language = resolve_language(translation_lang) if translation_lang else None
    options = ImportOptions(language, translation_language, roles, encoding)
    imports = read_files(files, translation_paths, options)
    lines = []
    for contents, additions in zip(imports, store_contents(data, language, imports), strict=True):
        lines += [f"{contents.path}: {contents.description}", *(f"  ({x})" for x in contents.notes)]
        for description, known_count, paths in additions:
            known = f" ({known_count:,} already present or repeated)" if known_count else ""
            lines.append(f"  {description}{known}: {', '.join(map(str, paths)) or 'nothing new'}")
        code = identify_metalanguage(text for text, _ in contents.texts)
        if code not in (None, language.code):
            name = resolve_language(str(code)).name
            log_warning(f"the text looks like {name}; check --lang and --field", contents.path)
    data_option = f"--data {shlex.quote(str(data))}"
    if not list_raw_texts(data, language):
        lines.append(f"Next: import sentences in {language.name}, which augment needs.")
    else:
        if not any(treebank.train for treebank in catalogue.treebanks):
            lines.append(f"Next: udgraft fetch --only ud {data_option}  # to train a teacher on")
        lines.append(f"Next: udgraft augment --langs {shlex.quote(language.code)} {data_option}")
    click.echo("\n".join(map(escape_control_characters, lines)))
