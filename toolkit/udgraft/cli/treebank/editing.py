"""The `udgraft treebank` commands that write CoNLL-U: split, sample, separate, retag and morph."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from udgraft.cli import options
from udgraft.errors import InputError
from udgraft.io.logging import format_count, log_warning, logger

if TYPE_CHECKING:
    from udgraft.treebank.retagging import TaggedFormat

_DEFAULT_RATIOS = (80, 10, 10)


def _create_list_parser(
    convert: Callable[[str], object], example: str
) -> Callable[..., list[Any] | None]:
    def parse_list(context: click.Context, option: click.Option, text: str | None) -> Any:
        try:
            return None if text is None else [convert(item.strip()) for item in text.split(",")]
        except ValueError:
            raise click.BadParameter(f"{text!r} is not a list like {example}") from None

    return parse_list


@click.command("split")
@options.files_argument
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The output directory.")
@click.option(
    "--ratios",
    metavar="TRAIN,[DEV,]TEST",
    callback=_create_list_parser(float, "80,10,10"),
    help="Relative sizes.  [default: 80,10,10]",
)
@click.option(
    "--counts",
    metavar="TRAIN,[DEV,]TEST",
    callback=_create_list_parser(
        lambda item: None if item == "rest" else int(item), "rest,100,200"
    ),
    help="Sizes in sentences; one may be 'rest'.",
)
@click.option("--folds", type=int, help="Make this many folds for cross-validation.")
@click.option("--by-document", is_flag=True, help="Keep each '# newdoc' document in one split.")
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="The random seed."
)
@click.option("--name", help="Write NAME-train.conllu and so on.  [default: from the first file]")
@options.overwrite_option
def split_treebank(
    files: tuple[Path, ...],
    out: Path,
    ratios: list[float] | None,
    counts: list[int | None] | None,
    folds: int | None,
    by_document: bool,
    seed: int,
    name: str | None,
    overwrite: bool,
) -> None:
    """Split sentences into train, dev and test files, or into folds.

    Sentences with a '# synthetic' comment go only to train, and do not count in the sizes.

    The files are named as in a UD release, and keep the input's order; --folds writes fold-1/ and
    so on. A sentence that occurs twice in the input can be in two splits.

    \b
    Examples:
      udgraft treebank split br_keb-ud-test.conllu --out split
      udgraft treebank split all.conllu --counts rest,100,200 --seed 1 --out split
      udgraft treebank split all.conllu --folds 5 --by-document --out folds
    """
    from udgraft.treebank.files import write_editable_files
    from udgraft.treebank.splitting import Splitter, get_treebank_name

    if sum(option is not None for option in (ratios, counts, folds)) > 1:
        raise click.UsageError("specify only one of --ratios, --counts and --folds")
    if name and "/" in name:
        raise click.UsageError(
            f"--name {name} must be a file name prefix; put directories in --out"
        )
    if out.exists() and not out.is_dir():
        raise InputError("is a file, but --out must be a directory", out)
    name = name or get_treebank_name(files[0])
    splitter = Splitter(files, seed=seed, by_document=by_document)
    if folds is not None:
        splits = splitter.split_into_folds(folds, name)
    elif counts:
        splits = splitter.split_by_counts(counts, name)
    else:
        splits = splitter.split_by_ratios(ratios or _DEFAULT_RATIOS, name)
    texts_by_path = {out / path: texts for path, texts in splits.items()}
    write_editable_files(texts_by_path, files, overwrite=overwrite)
    for path, texts in texts_by_path.items():
        click.echo(f"{path}: {format_count(len(texts), 'sentence')}")


@click.command("sample")
@options.files_argument
@click.option(
    "-n",
    "--sentences",
    "size",
    type=click.IntRange(min=1),
    default=50,
    show_default=True,
    help="The sample size.",
)
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="The random seed."
)
@click.option("--form", "forms", multiple=True, help="Only sentences with this word.")
@click.option("--tag", "tags", multiple=True, help="Only sentences with a word of this UPOS.")
@click.option("--relation", "relations", multiple=True, help="Only sentences with this relation.")
@click.option(
    "--exclude",
    multiple=True,
    type=options.EXISTING_FILE,
    help="Exclude this file's sentences, such as an earlier sample's.",
)
@click.option("--blank", is_flag=True, help="Keep only the tokens, for a second annotator.")
@options.output_option
@options.overwrite_option
def sample_sentences(
    files: tuple[Path, ...],
    size: int,
    seed: int,
    forms: tuple[str, ...],
    tags: tuple[str, ...],
    relations: tuple[str, ...],
    exclude: tuple[Path, ...],
    blank: bool,
    output: Path,
    overwrite: bool,
) -> None:
    """Draw sentences at random from files or directories, for review.

    --form, --tag and --relation describe one word. They and --exclude may be repeated.

    Each sentence gets `# sampled_from`, with its file and line. With one seed, a larger sample
    contains a smaller one.

    \b
    Examples:
      udgraft treebank sample trees.conllu -n 50 -o review.conllu
      udgraft treebank sample trees.conllu -n 20 --blank -o second-annotator.conllu
      udgraft treebank sample trees.conllu --tag AUX --relation advmod --exclude review.conllu
    """
    from udgraft.treebank.conllu import format_sentence
    from udgraft.treebank.files import list_distinct_files, read_conllu_files, write_editable_files
    from udgraft.treebank.sampling import WordFilter, draw_sample, remove_annotation

    inputs = list_distinct_files(files)
    word_filter = WordFilter(forms, tags, relations)
    sample, eligible_count = draw_sample(
        read_conllu_files(inputs), size, seed, word_filter, read_conllu_files(exclude)
    )
    if not sample:
        raise InputError("no sentences to draw from", None if files[1:] else files[0])
    if eligible_count < size:
        log_warning(f"fewer than {size:,} sentences are eligible, so the sample has them all")
    texts = [*map(format_sentence, map(remove_annotation, sample) if blank else sample)]
    write_editable_files({output: texts}, [*inputs, *exclude], overwrite=overwrite)
    logger.info("Sampled %s of %s.", f"{len(sample):,}", format_count(eligible_count, "sentence"))


@click.command("separate")
@options.files_argument
@options.output_option
@options.overwrite_option
@click.option(
    "--aside",
    type=options.OUTPUT_FILE,
    help="The file for rejected segments.  [default: NAME-aside.conllu for -o NAME.conllu]",
)
@click.option(
    "--implied-roots",
    is_flag=True,
    help="Make a segment's only headless word its root, for tools that draw no root arc.",
)
@click.option("--keep-single-words", is_flag=True, help="Accept trees of one word.")
def separate_paragraphs(
    files: tuple[Path, ...],
    output: Path,
    overwrite: bool,
    aside: Path | None,
    implied_roots: bool,
    keep_single_words: bool,
) -> None:
    """Split annotated paragraphs into trees, at each boundary that no arc crosses.

    A segment that is one word, cyclic, multi-rooted, incomplete or otherwise invalid goes to a
    second file, with the reason. Correct it there, and separate that file in turn.

    The reason is in `# set_aside`, and the file and line in `# set_aside_from`. Paragraph `p` gives
    the trees `p-1`, `p-2` and so on, and a repeated ID gets `~2`. A comment that describes the
    whole paragraph, such as `text_en`, gets the prefix `paragraph_`. With --implied-roots, a
    forgotten arc can be taken for a sentence end.

    \b
    Example:
      udgraft treebank separate paragraphs.conllu -o trees.conllu
    """
    from udgraft.io.files import is_special_file, strip_compression_suffix
    from udgraft.treebank.conllu import format_sentence
    from udgraft.treebank.files import list_distinct_files, read_conllu_files, write_editable_files
    from udgraft.treebank.separation import Separator

    if not aside and is_special_file(output):
        raise click.UsageError("specify a file with -o or --aside, for the rejected segments")
    aside = aside or output.with_name(f"{Path(strip_compression_suffix(output)).stem}-aside.conllu")
    if aside.resolve() == output.resolve():
        raise click.UsageError(f"-o and --aside must differ, but both are {output}")
    inputs = list_distinct_files(files)
    separator = Separator(implied_roots=implied_roots, keep_single_words=keep_single_words)
    paragraphs = read_conllu_files(inputs, lenient=True)
    trees = [*map(format_sentence, separator.extract_trees(paragraphs))]
    if not separator.paragraph_count:
        raise InputError("no paragraphs to separate", None if files[1:] else files[0])
    # The rejected segments are written first, so that an interruption cannot lose them.
    rejected = [*map(format_sentence, separator.rejected)]
    texts_by_path = ({aside: rejected} if rejected or aside.is_file() else {}) | {output: trees}
    write_editable_files(texts_by_path, inputs, overwrite=overwrite)
    paragraph_count = format_count(separator.paragraph_count, "paragraph")
    logger.info("Extracted %s from %s.", format_count(len(trees), "tree"), paragraph_count)
    if rejected:
        reasons = ", ".join(f"{name} {n:,}" for name, n in separator.reason_counts.most_common())
        logger.info("Rejected segments are in %s: %s.", aside, reasons)


@click.command("retag")
@options.files_argument
@click.option("--map", "mapping", required=True, metavar="NAME|FILE", help="A TSV file, or mgnn.")
@click.option(
    "--format",
    "input_format",
    type=click.Choice(["auto", "conllu", "angles", "slashes", "columns"]),
    default="auto",
    help="angles is <TAG word>, slashes is word/TAG, and columns has a word and its tag a line.",
)
@click.option(
    "--from",
    "column",
    type=click.Choice(["xpos", "upos"], case_sensitive=False),
    default="xpos",
    help="The column of CoNLL-U to convert. Default: XPOS, or UPOS where that is blank.",
)
@click.option("--no-features", is_flag=True, help="Omit the mapping's features.")
@click.option(
    "--split",
    "rules",
    metavar="RULES",
    help="Split the clitics of compound tags into words, using a rule file or `tagalog`.",
)
@options.output_option
@options.overwrite_option
def retag_corpus(
    files: tuple[Path, ...],
    mapping: str,
    input_format: TaggedFormat,
    column: str,
    no_features: bool,
    rules: str | None,
    output: Path,
    overwrite: bool,
) -> None:
    """Convert a corpus's own tags to universal ones, as CoNLL-U.

    A tag that the mapping lacks is listed, and its words get no UPOS.

    \b
    Examples:
      udgraft treebank retag corpus.txt --map mgnn --split tagalog -o tagged.conllu
      udgraft treebank retag old.conllu --map my-tags.tsv -o new.conllu
    """
    from udgraft.io.outputs import guard_output
    from udgraft.rules import find_bundled_or_user_file
    from udgraft.text.analyser import Analyser, find_rule_file
    from udgraft.treebank.conllu import write_conllu
    from udgraft.treebank.files import deduplicate_sentence_ids
    from udgraft.treebank.retagging import Retagger, TagMap

    mapping_path = find_bundled_or_user_file(mapping, ".tsv")
    inputs = [*files, mapping_path, *([find_rule_file(rules)] if rules else [])]
    with guard_output(output, overwrite=overwrite, inputs=inputs):
        retagger = Retagger(
            TagMap(mapping_path),
            from_upos=column == "upos",
            with_features=not no_features,
            split_token=partial(Analyser.load(rules).split, is_multiword=True) if rules else None,
        )
        write_conllu(output, deduplicate_sentence_ids(retagger.convert_files(files, input_format)))
    sentences = format_count(retagger.sentence_count, "sentence")
    logger.info("%s converted in %s", format_count(retagger.mapped_count, "tag"), sentences)
    if retagger.unsplit_count:
        tokens = format_count(retagger.unsplit_count, "token")
        log_warning(f"--split {rules} could not split {tokens} with a clitic tag")
    if retagger.unmapped_counts:
        words = format_count(retagger.unmapped_counts.total(), "word")
        log_warning(f"--map {mapping} lacks the tags of {words}:")
    for tag, count in retagger.unmapped_counts.most_common():
        logger.warning("%8s %s  first at %s", f"{count:,}", tag, retagger.first_locations[tag])


def _split_list(text: str) -> list[str]:
    return text.replace(",", " ").split()


@click.command("morph")
@options.files_argument
@click.option("--orders", default="", metavar="VSO,SVO", help="The constituent orders to generate.")
@click.option("--without-object", is_flag=True, help="Also rotate clauses that have no object.")
@click.option("--crop", is_flag=True, help="Keep the predicate with one argument at a time.")
@click.option(
    "--inversion-markers",
    default="",
    metavar="WORD,...",
    help="Spellings of a word that follows a subject only before its verb. The first is inserted.",
)
@click.option(
    "--inversion-relation",
    default="discourse",
    show_default=True,
    metavar="DEPREL",
    help="The relation of an inserted marker to the verb.",
)
@click.option("--with-originals", is_flag=True, help="Write each sentence before its morphs.")
@options.output_option
@options.overwrite_option
def morph_sentences(
    files: tuple[Path, ...],
    orders: str,
    without_object: bool,
    crop: bool,
    inversion_markers: str,
    inversion_relation: str,
    with_originals: bool,
    output: Path,
    overwrite: bool,
) -> None:
    """Generate sentences by reordering and cropping main clauses.

    The root's subject and object move with all their words, and the predicate with its auxiliaries,
    compounds and adjacent adverbs. Text, capitals and the enhanced graph are rebuilt, and a new
    sentence has `# synthetic = morph` and `# morph_of`. A sentence is skipped and counted if a head
    is missing, a phrase is discontinuous or a multiword token would be split.

    \b
    Examples:
      udgraft treebank morph tl.conllu --orders VSO,VOS,SVO --inversion-markers ay -o more.conllu
      udgraft treebank morph tr.conllu --crop --with-originals -o more.conllu
    """
    from pydantic import ValidationError

    from udgraft.io.outputs import guard_output
    from udgraft.runs.recipe import MorphSettings
    from udgraft.treebank.conllu import write_conllu
    from udgraft.treebank.files import deduplicate_sentence_ids, read_conllu_files
    from udgraft.treebank.morphing import generate_morphs
    from udgraft.treebank.sentence import Sentence

    try:
        settings = MorphSettings.model_validate({
            "orders": _split_list(orders.upper()),
            "without_object": without_object,
            "crop": crop,
            "inversion_markers": _split_list(inversion_markers),
            "inversion_relation": inversion_relation,
        })  # fmt: skip
    except ValidationError as error:
        first_error = error.errors()[0]
        option = f"--{str(first_error['loc'][0]).replace('_', '-')}: " if first_error["loc"] else ""
        raise click.UsageError(option + first_error["msg"].removeprefix("Value error, ")) from None
    if not settings.is_enabled:
        raise click.UsageError("specify --orders, --crop or both")
    skip_counts: Counter[str] = Counter()
    sentence_count = morph_count = 0

    def generate_sentences() -> Iterator[Sentence]:
        nonlocal sentence_count, morph_count
        for sentence in read_conllu_files(files):
            morphs = generate_morphs(sentence, settings, skip_counts)
            sentence_count, morph_count = sentence_count + 1, morph_count + len(morphs)
            yield from [sentence, *morphs] if with_originals else morphs

    with guard_output(output, overwrite=overwrite, inputs=files):
        write_conllu(output, deduplicate_sentence_ids(generate_sentences()))
    sentences = format_count(sentence_count, "sentence")
    logger.info("%s from %s", format_count(morph_count, "morph"), sentences)
    for reason, count in skip_counts.most_common():
        logger.info("%8s %s", f"{count:,}", reason)
