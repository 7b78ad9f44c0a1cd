"""`udgraft parse`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from udgraft.cli import options

if TYPE_CHECKING:
    from udgraft.runs.defaults import Decoder, ParsingPrecision
    from udgraft.text.reading import InputFormat

COLUMN_SOURCES = click.Choice(["model", "analyser", "input"])


@click.command("parse")
@click.argument("model", type=click.Path())
@click.argument(
    "input_path",
    metavar="INPUT",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
)
@options.output_option
@options.overwrite_option
@click.option(
    "--format",
    "input_format",
    type=click.Choice(["auto", "conllu", "prose", "paragraphs", "text", "tokens"]),
    default="auto",
    help="prose has blank lines between paragraphs, paragraphs has one per line, and text and "
    "tokens have one sentence per line; tokens is split at spaces only. Default: detect it.",
)
@click.option(
    "--segmenter",
    type=click.Choice(["auto", "rules", "punkt", "trained", "thai"]),
    help="This and the next seven options override the model's pipeline settings.",
)
@click.option("--letters", metavar="SIGNS", help='Signs that are letters, as in "+\'".')
@click.option("--non-letters", metavar="SIGNS", help="Signs that are never part of a word.")
@click.option("--analyser", metavar="RULES", help='A rule file, a bundled name, or "" for none.')
@click.option("--lemma", type=COLUMN_SOURCES, help="The source of LEMMA.")
@click.option("--upos", type=COLUMN_SOURCES, help="The source of UPOS.")
@click.option("--feats", type=COLUMN_SOURCES, help="The source of FEATS.")
@click.option(
    "--tree", type=click.Choice(["model", "input"]), help="The source of HEAD and DEPREL."
)
@click.option(
    "--decoder", type=click.Choice(["mst", "eisner"]), help="Default: the model's decoder."
)
@click.option("--lang", help="The language of INPUT. Default: identify each sentence's.")
@options.precision_option
@click.option("--confidence", is_flag=True, help="Add each word's Confidence to MISC.")
def command(
    model: str,
    input_path: Path,
    output: Path,
    overwrite: bool,
    input_format: InputFormat,
    decoder: Decoder | None,
    lang: str | None,
    precision: ParsingPrecision,
    confidence: bool,
    **pipeline: str | None,
) -> None:
    """Parse CoNLL-U or raw text; - is standard input.

    MODEL is a directory, or the name of a model on the Hugging Face Hub: OWNER/NAME[@REVISION].

    \b
    udgraft parse out/standard-br-tl-yo/student/model story.txt -o story.conllu
    udgraft parse MODEL tagged.conllu --upos input --analyser tagalog --lemma analyser
    """
    from udgraft.data.hub import resolve_model
    from udgraft.distributed.process_group import join_process_group
    from udgraft.workflows.parse import parse_file

    with join_process_group() as process_group:
        parse_file(
            process_group.run_on_rank_zero(lambda: resolve_model(model)),
            input_path,
            output,
            input_format=input_format,
            decoder=decoder,
            precision=precision,
            confidence=confidence,
            language=lang,
            overwrite=overwrite,
            pipeline_overrides={key: value for key, value in pipeline.items() if value is not None},
            process_group=process_group,
        )
