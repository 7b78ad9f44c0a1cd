"""The `udgraft treebank export` command."""

from pathlib import Path

import click

from udgraft.cli import options
from udgraft.io.logging import format_count


@click.command("export")
@options.files_argument
@click.option(
    "-o", "--out", required=True, type=options.OUTPUT_DIRECTORY, help="The output directory."
)
@click.option("--lang", help="The language.  [default: from the file or directory names]")
@click.option("--name", help="The treebank's identifier.  [default: from --out, or Main]")
@click.option("--licence", "--license", help="The licence, such as 'CC BY-SA 4.0'.")
@click.option("--genre", help="UD's genres, such as 'news fiction'.")
@click.option("--contributors", help="As in 'Borg, Ann; Vella, Joe'.")
@click.option("--contact", help="The maintainer's e-mail address.")
@click.option(
    "--unmarked",
    type=click.Choice(["checked", "unchecked"]),
    help="The status of sentences without marks, such as your own trees or a parser's output.",
)
@click.option("--include-unchecked", is_flag=True, help="Add the unchecked trees to train.")
@options.overwrite_option
def export_release(
    files: tuple[Path, ...],
    out: Path,
    lang: str | None,
    name: str | None,
    licence: str | None,
    genre: str | None,
    contributors: str | None,
    contact: str | None,
    unmarked: str | None,
    include_unchecked: bool,
    overwrite: bool,
) -> None:
    """Write the checked sentences as a treebank directory for a UD release.

    Where files have versions of one sentence, the last checked version is used.

    \b
    Example:
      udgraft treebank export out/mt.conllu corrected.conllu -o UD_Maltese-Field
    """
    from udgraft.workflows.treebank_export import export_treebank

    values = {"License": licence, "Genre": genre, "Contributors": contributors, "Contact": contact}
    sentences_by_path = export_treebank(
        files,
        out,
        language=lang,
        name=name,
        metadata={key: value for key, value in values.items() if value},
        unmarked=unmarked,
        include_unchecked=include_unchecked,
        overwrite=overwrite,
    )
    for path, sentences in sentences_by_path.items():
        words = format_count(sum(len(sentence.words) for sentence in sentences), "word")
        click.echo(f"{path}: {format_count(len(sentences), 'sentence')}, {words}")
