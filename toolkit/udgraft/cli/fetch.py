"""`udgraft fetch`."""

from typing import Any

import click

from udgraft.cli.options import OUTPUT_DIRECTORY
from udgraft.data import request
from udgraft.runs.defaults import DEFAULT_DATA


def _split_names(context: click.Context, option: click.Parameter, value: str | None) -> list[str]:
    return [name.strip() for name in (value or "").split(",") if name.strip()]


@click.command("fetch", context_settings={"show_default": True})
@click.option(
    "--langs", "languages", callback=_split_names, help="Comma-separated codes or names: br,tl,yo."
)
@click.option(
    "--data",
    "data_directory",
    type=OUTPUT_DIRECTORY,
    default=DEFAULT_DATA,
    help="The data directory to download into.",
)
@click.option(
    "--only",
    "component_types",
    type=click.Choice(request.COMPONENT_TYPES),
    multiple=True,
    help="Fetch only this component. Repeatable.",
)
@click.option(
    "--ud",
    "release",
    metavar="RELEASE",
    show_default=request.DEFAULT_RELEASE,
    help="A UD version number, or its LINDAT handle.",
)
@click.option("--recipe", "recipe_name", default="standard", help="Fetch this recipe's encoders.")
@click.option("--encoder", metavar="NAME", help="Fetch this Hugging Face model instead.")
@click.option(
    "--corpora",
    callback=_split_names,
    show_default="curated corpora",
    help="OPUS corpora, in order of preference.",
)
@click.option(
    "--pivots",
    callback=_split_names,
    default=request.DEFAULT_PIVOTS,
    help="The source languages of the parallel text.",
)
@click.option(
    "--max-mb",
    "max_megabytes",
    type=click.FloatRange(0, min_open=True),
    metavar="MB",
    default=request.DEFAULT_MAX_MEGABYTES,
    help="The download limit for each language's raw text, and again for its parallel text.",
)
@click.option(
    "--lindat-url",
    envvar="UDGRAFT_LINDAT_URL",
    show_envvar=True,
    default=request.LINDAT_API,
    metavar="URL",
    help="A mirror of LINDAT's API, for UD.",
)
@click.option(
    "--opus-url",
    envvar="UDGRAFT_OPUS_URL",
    show_envvar=True,
    default=request.OPUS_API,
    metavar="URL",
    help="A mirror of OPUS's API, for the text.",
)
@click.option(
    "--hub-url",
    show_default="HF_ENDPOINT, or https://huggingface.co",
    metavar="URL",
    help="A mirror of the Hub, for the encoder.",
)
@click.option("--verify", is_flag=True, help="Only verify the data directory's checksums.")
def command(
    component_types: tuple[str, ...],
    recipe_name: str,
    encoder: str | None,
    verify: bool,
    **fields: Any,
) -> None:
    """Download UD, raw and parallel text, and the encoders.

    The data directory then works offline. The same command resumes, and never replaces a file
    that you wrote or modified.

    --ud takes 2.3 to 2.19, or a later release's handle, as in 11234/1-6316. The default corpora
    are, in order of preference: Tatoeba, OfisPublik, GlobalVoices, News-Commentary, SETIMES,
    WMT-News, tico-19, TED2020, pmindia, ALT, Books, Europarl, wikimedia, Wikipedia, bible-uedin,
    QED and OpenSubtitles. The corpus that reaches --max-mb is truncated, and later ones are
    skipped. Other --corpora, --pivots or --max-mb replace the text that was fetched before.

    \b
    udgraft fetch --langs br,tl,yo
    udgraft fetch --only ud --ud 2.3 --data data-2.3
    """
    from udgraft.data.fetch import fetch_data, verify_data
    from udgraft.parser.conversion import convert_pickled_weights
    from udgraft.report.tables import print_table
    from udgraft.runs.loader import load_recipe

    fetch_request = request.FetchRequest(
        component_types=component_types or request.COMPONENT_TYPES,
        encoders=[encoder] if encoder else load_recipe(recipe_name).list_encoders(),
        **fields,
    )
    if verify:
        result = verify_data(fetch_request.data_directory)
    elif not fetch_request.languages and {"raw", "parallel"} & {*fetch_request.component_types}:
        raise click.UsageError("Specify languages, as in --langs br,tl,yo, or use --only ud.")
    else:
        result = fetch_data(fetch_request, convert_pickled_weights)
    if result.summaries:
        print_table(None, list(result.summaries.items()))
    for message in result.errors:
        click.ClickException(message).show()
    if result.errors:
        raise SystemExit(1)
