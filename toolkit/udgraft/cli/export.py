"""`udgraft export`."""

from pathlib import Path

import click

from udgraft.cli import options
from udgraft.cli.options import EXISTING_DIRECTORY, EXISTING_FILE, LANGUAGES, OUTPUT_DIRECTORY
from udgraft.runs.defaults import EXPORT_SUBWORDS


@click.command("export", cls=options.MultiValueCommand)
@click.argument("model", type=EXISTING_DIRECTORY)
@click.option("-o", "--output", type=OUTPUT_DIRECTORY, required=True, help="The new directory.")
@click.option(
    "--langs",
    type=LANGUAGES,
    help="The languages to keep. Default: a student's target languages, or else all.",
)
@click.option("--raw", type=EXISTING_FILE, multiple=True, help="More text of these languages.")
@click.option("--test", type=EXISTING_FILE, multiple=True, help="A treebank to score for the card.")
@click.option("--data", type=EXISTING_DIRECTORY, help="Take --raw and --test from this directory.")
@click.option(
    "--subwords",
    type=click.IntRange(min=0),
    default=EXPORT_SUBWORDS,
    show_default=True,
    help="The vocabulary size for each language, excluding single characters.",
)
@options.overwrite_option
def command(
    model: Path,
    output: Path,
    langs: list[str] | None,
    raw: tuple[Path, ...],
    test: tuple[Path, ...],
    data: Path | None,
    subwords: int,
    overwrite: bool,
) -> None:
    """Write a small copy of a model, for sharing.

    The copy has only the vocabulary that its languages need, 16-bit weights and a model card.

    \b
    udgraft export out/standard-br-tl-yo/student/model --langs br --data data -o breton-parser
    """
    from udgraft.io.files import list_files
    from udgraft.io.http import MEGABYTE
    from udgraft.io.logging import logger
    from udgraft.workflows.export import export_model

    export_model(
        model,
        output,
        subword_limit=subwords,
        language_labels=langs or (),
        raw=raw,
        test_paths=test,
        data_directory=data,
        overwrite=overwrite,
    )
    sizes = (sum(p.stat().st_size for p in list_files(d)) / MEGABYTE for d in (output, model))
    logger.info("The exported model has {:,.0f} MB, and the original {:,.0f} MB.".format(*sizes))
    click.echo(output)
