"""`udgraft project`: translation, word alignment and tree projection as separate commands."""

import os
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from udgraft.cli import options
from udgraft.cli.options import EXISTING_DIRECTORY, EXISTING_FILE, OUTPUT_FILE
from udgraft.io.logging import logger
from udgraft.io.outputs import guard_output

if TYPE_CHECKING:
    from udgraft.projection.translation import Translator
    from udgraft.runs.defaults import ParsingPrecision
    from udgraft.text.reading import InputFormat
    from udgraft.workflows.project import Aligner, ProjectionMethod


def _add_aligner_options(function: Callable[..., None]) -> Callable[..., None]:
    """Return `function` with the aligner options, which it receives as one `aligner`."""

    @click.option(
        "--aligner",
        "methods",
        type=click.Choice(["hmm", "eflomal", "argmax", "itermax", "match"]),
        multiple=True,
        help="Repeat to combine. Default: itermax, with hmm from 500 pairs.",
    )
    @click.option(
        "--encoder", help="For argmax, itermax and match. Default: the model's, or mBERT."
    )
    @click.option("--layer", type=click.IntRange(1), help="Encoder layer. Default: 8.")
    @options.precision_option
    @wraps(function)
    def call_with_aligner(
        methods: tuple[str, ...],
        encoder: str | None,
        layer: int | None,
        precision: ParsingPrecision,
        **kwargs: Any,
    ) -> None:
        from udgraft.workflows.project import Aligner

        if (encoder or layer) and methods and {*methods} <= {"hmm", "eflomal"}:
            raise click.UsageError("--encoder and --layer need --aligner argmax, itermax or match.")
        if kwargs.get("links") and (methods or encoder or layer):
            raise click.UsageError("--links excludes --aligner, --encoder and --layer.")
        function(aligner=Aligner(methods, encoder, layer, precision), **kwargs)

    return call_with_aligner


@click.group("project")
def dispatch_project_command() -> None:
    """Project trees from translations.

    \b
    udgraft project trees news.ky.txt news.tr.txt --model MODEL -o ky.conllu
    """


@dispatch_project_command.command("trees")
@click.argument("target", type=EXISTING_FILE)
@click.argument("sources", type=EXISTING_FILE, nargs=-1, required=True)
@click.option("--model", type=EXISTING_DIRECTORY, help="Parses the sources that have no trees.")
@click.option("--teacher", type=EXISTING_DIRECTORY, help="Parses the target. Default: --model.")
@click.option(
    "--method",
    type=click.Choice(["graft", "copy", "vote"]),
    help="Default: graft if there is a model, else vote.",
)
@_add_aligner_options
@click.option("--links", type=EXISTING_FILE, multiple=True, help="A Pharaoh file for each source.")
@click.option("--analyser", type=EXISTING_FILE, help="An Apertium analyser, or its saved output.")
@click.option(
    "--labelled", type=EXISTING_FILE, multiple=True, help="Trees to train vote's labeller."
)
@click.option("--best", type=click.IntRange(1), help="Keep only the N best-aligned sentences.")
@options.input_format_option
@click.option("--html", type=OUTPUT_FILE, help="Also draw source trees, links and projected trees.")
@options.output_option
@options.overwrite_option
def run_projection(
    sources: tuple[Path, ...],
    model: Path | None,
    teacher: Path | None,
    method: ProjectionMethod | None,
    links: tuple[Path, ...],
    html: Path | None,
    output: Path,
    overwrite: bool,
    **kwargs: Any,
) -> None:
    """Project trees onto TARGET's sentences from their translations in SOURCES.

    Each file is CoNLL-U, or has one sentence a line.

    --links reads the output of `project align` or of any other aligner, with `2?0` or `2p0` for a
    possible link; pass that aligner's input with --format tokens. --analyser takes a `.bin` file
    for lt-proc, an `.hfst` or `.hfstol` file for hfst-proc, or saved output such as
    `^cats/cat<n><pl>$`. A word gets the first reading that has its projected tag, or else the first
    reading. --html draws the first 1,000 sentences.

    \b
    udgraft project trees news.ky.txt news.tr.txt --model MODEL -o ky.conllu --html ky.html
    """
    from udgraft.report.html import write_projection_page
    from udgraft.treebank.annotation import ConfidenceStatistics
    from udgraft.treebank.conllu import write_conllu
    from udgraft.workflows.project import ProjectionRequest, project_trees

    teacher = teacher or model
    method = method or ("graft" if teacher else "vote")
    if method == "graft" and not teacher:
        raise click.UsageError("--method graft requires --model or --teacher.")
    if method == "copy" and len(sources) > 1:
        raise click.UsageError(f"--method copy takes one source, not {len(sources)}.")
    if kwargs["labelled"] and method != "vote":
        raise click.UsageError("--labelled requires --method vote.")
    if links and len(links) != len(sources):
        raise click.UsageError(f"Give --links once for each source ({len(sources)}), in order.")
    if html and html.resolve() == output.resolve():
        raise click.UsageError("--html and --output name the same file.")

    request = ProjectionRequest(
        sources=sources, method=method, links=links, parser=model, teacher=teacher, **kwargs
    )
    guard_path = partial(guard_output, overwrite=overwrite, inputs=request.input_paths)
    with guard_path(output), guard_path(html):
        projected, statistics = project_trees(request), ConfidenceStatistics()
        for tree, _ in projected:
            statistics.add_sentence(tree)
        write_conllu(output, (tree for tree, _ in projected))
        if html:
            write_projection_page(html, projected, statistics)
    logger.info(
        f"{statistics.tree_count:,} trees of {statistics.word_count:,} words. About "
        f"{statistics.expected_corrections:,.0f} words may "
        f"need another head or relation; {statistics.doubtful_count:,} are marked Doubtful=Yes."
    )


@dispatch_project_command.command("align")
@click.argument("source", type=EXISTING_FILE)
@click.argument("target", type=EXISTING_FILE)
@_add_aligner_options
@click.option("--scores", is_flag=True, help="Write 0-1:0.85 instead of 0-1.")
@options.input_format_option
@options.output_option
@options.overwrite_option
def run_alignment(
    source: Path,
    target: Path,
    aligner: Aligner,
    scores: bool,
    input_format: InputFormat,
    output: Path,
    overwrite: bool,
) -> None:
    """Align the words of two parallel files, and write Pharaoh format.

    Each pair gets a line, which is empty if the pair is skipped. `2-0` links the source's third
    word to the target's first, counting the words that `udgraft parse` finds. Without --scores,
    links that score under 0.3 are dropped, unless one SimAlign method alone made them.

    \b
    udgraft project align news.en.txt news.tl.txt --format tokens -o en-tl.links
    """
    from udgraft.workflows.project import align_files

    with guard_output(output, overwrite=overwrite, inputs=[source, target]):
        align_files(source, target, output, aligner, input_format, scores)


@dispatch_project_command.command("translate")
@click.argument("text", type=EXISTING_FILE)
@click.option("--from", "from_language", required=True, help="TEXT's language.")
@click.option("--to", "to_language", required=True, help="The language that you can parse.")
@click.option("--model", required=True, help="A Hugging Face model, or one of the endpoint's.")
@click.option("--endpoint", metavar="URL", help="An OpenAI-style API. TEXT is sent to it.")
@click.option("--prefix", default="", help="Prepended to each line, for models such as T5.")
@click.option("--cache", type=OUTPUT_FILE, help="Default: udgraft/translations.db in ~/.cache.")
@options.input_format_option
@options.output_option
@options.overwrite_option
def run_translation(
    text: Path,
    from_language: str,
    to_language: str,
    model: str,
    endpoint: str | None,
    prefix: str,
    cache: Path | None,
    input_format: InputFormat,
    output: Path,
    overwrite: bool,
) -> None:
    """Translate TEXT, one line for each sentence. An endpoint's key is read from UDGRAFT_CHAT_KEY.

    A Hugging Face model takes the languages in its own codes. An endpoint gets 20 numbered lines at
    a time, and is asked to keep the word order. A batch with an invalid response is requested again
    in halves; timeouts and status 408, 429 or 5xx are retried. A line that still fails stays blank,
    and is reported.

    \b
    udgraft project translate news.ky.txt --from kir_Cyrl --to tur_Latn \\
        --model facebook/nllb-200-distilled-600M -o news.tr.txt
    """
    from udgraft.io.files import check_writable
    from udgraft.projection.translation import translate_file

    translator: Translator
    if endpoint:
        from udgraft.projection.translation import KEY_VARIABLE, ChatTranslator
        from udgraft.treebank.languages import resolve_language

        names = resolve_language(from_language).name, resolve_language(to_language).name
        translator = ChatTranslator(endpoint, model, *names, os.environ.get(KEY_VARIABLE, ""))
    else:
        from udgraft.distributed.process_group import SINGLE_PROCESS
        from udgraft.parser.device import choose_device
        from udgraft.projection.seq2seq import ModelTranslator

        translator = ModelTranslator(
            model, from_language, to_language, prefix, choose_device(SINGLE_PROCESS)
        )
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = cache or cache_directory / "udgraft/translations.db"
    check_writable(cache, "; name another --cache")
    with guard_output(output, overwrite=overwrite, inputs=[text, cache]):
        translate_file(text, output, translator, cache, input_format)
