"""The `udgraft treebank` commands that describe CoNLL-U files: check, stats, agree and show."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from udgraft.cli import options
from udgraft.errors import InputError
from udgraft.io.logging import format_count, log_warning, logger

if TYPE_CHECKING:
    from udgraft.evaluation.agreement import Agreement
    from udgraft.report.tables import Table
    from udgraft.report.trees import TreeView

_TOTAL_HEADING = "(total)"
_MAX_LISTED_DISAGREEMENTS = 5
_TEMPLATE_BY_SUFFIX = {".html": "show.html", ".htm": "show.html", ".svg": "show.svg"}
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


@click.command("check")
@options.files_argument
@click.option("--strict", is_flag=True, help="Also exit with 1 for an error of level 3.")
def check_treebanks(files: tuple[Path, ...], strict: bool) -> None:
    """List format and tree problems, and exit with 1 if there are any.

    These are the errors of levels 1 and 2 of the official UD validator. Violations of
    UD's universal guidelines, its level 3, are listed too. Levels 4 and 5 are not checked.

    \b
    Example:
      udgraft treebank check out/*.conllu
    """
    from udgraft.treebank.guidelines import GuidelineChecker, GuidelineViolation, GuidelineWarning
    from udgraft.treebank.validation import find_problems

    all_valid = True
    for path in files:
        counts = Counter[type]()
        for problem in find_problems(path, GuidelineChecker()):
            click.echo(str(problem))
            counts[type(problem)] += 1
        violation_count = counts[GuidelineViolation] + counts[GuidelineWarning]
        problem_count = counts.total() - violation_count
        summary = format_count(problem_count, "problem") if problem_count else "no problems"
        if violation_count:
            summary += f" at levels 1 and 2; {format_count(violation_count, 'problem')} at level 3"
        logger.info("%s: %s", path, summary)
        all_valid &= not problem_count and not (strict and counts[GuidelineViolation])
    if not all_valid:
        raise SystemExit(1)


@click.command("stats")
@options.files_argument
@click.option("--total", is_flag=True, help="Add a column for all the files together.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, keyed by file.")
def show_statistics(files: tuple[Path, ...], total: bool, as_json: bool) -> None:
    """Count sizes, labels, missing annotation and tree shapes, a column for each file.

    A treebank directory gets a column for each split, and one for the total.

    The JSON keys are `sentences`, `words`, `tokens`, `multiword_tokens`, `empty_nodes`,
    `shortest_sentence`, `mean_sentence_length`, `longest_sentence`, `missing`, `upos`, `relations`
    and `trees`, the number of complete trees. Only those count in `non_projective_trees` and
    `non_projective_arcs` (each also with `_percent`), `mean_arc_length`, `arc_lengths`,
    `head_first_percent` and `head_first_percent_by_relation`. The root's arc counts only in
    `non_projective_trees`.

    \b
    Examples:
      udgraft treebank stats data/ud/UD_Thai-TUD
      udgraft treebank stats br_keb-ud-test.conllu out/br.conllu
    """
    from udgraft.treebank.conllu import read_conllu
    from udgraft.treebank.files import list_conllu_files
    from udgraft.treebank.statistics import TreebankCounts

    counts_by_file: dict[Path, TreebankCounts] = {}  # A file that is named twice counts once.
    columns: dict[str, TreebankCounts] = {}
    for path in files:
        members = list_conllu_files(path)
        for file in members:
            if file.resolve() not in counts_by_file:
                counts_by_file[file.resolve()] = TreebankCounts.from_sentences(read_conllu(file))
            columns[str(file)] = counts_by_file[file.resolve()]
        if members[1:]:
            columns[str(path)] = sum((columns[str(file)] for file in members), TreebankCounts())
    if total:
        columns[_TOTAL_HEADING] = sum(counts_by_file.values(), TreebankCounts())
    statistics = {name: asdict(counts.compute_statistics()) for name, counts in columns.items()}
    if as_json:
        click.echo(json.dumps(statistics, indent=2, ensure_ascii=False))
    else:
        _print_statistics(statistics)


def _print_statistics(statistics: Mapping[str, Mapping[str, Any]]) -> None:
    from udgraft.report.tables import Cell, CellValue, print_table

    def create_row(label: str, values: Iterable[float | None]) -> list[CellValue]:
        return [label, *(Cell("-", 0) if value is None else value for value in values)]

    columns = list(statistics.values())
    rows = []
    for key, first_value in columns[0].items():
        if not isinstance(first_value, dict):
            rows.append(create_row(key.replace("_", " "), (column[key] for column in columns)))
            continue
        rows += [[title, *[None] * len(columns)] for title in ("", key.replace("_", " "))]
        default = None if "percent" in key else 0
        for label in _sort_labels(key, columns):
            rows.append(create_row(f"  {label}", (c[key].get(label, default) for c in columns)))
    file_names = [Path(path).absolute().name for path in statistics]
    print_table(["", *(file_names if len({*file_names}) == len(columns) else statistics)], rows)


def _sort_labels(key: str, columns: list[Mapping[str, Any]]) -> list[str]:
    """Return the row labels of section `key`, with tags and relations in descending frequency."""
    labels = list(dict.fromkeys(label for column in columns for label in column[key]))
    if key in ("missing", "arc_lengths"):
        return labels
    totals: Counter[str] = Counter()
    for column in columns:
        totals.update(column["upos" if key == "upos" else "relations"])
    return sorted(labels, key=lambda label: -totals[label])


@click.command("agree")
@options.files_argument
@click.option(
    "--by-id",
    "pair_by_id",
    is_flag=True,
    help="Compare only sentences whose sent_id both files have, in any order.",
)
@options.ignore_subtypes_option
@click.option("--json", "as_json", is_flag=True, help="Print unrounded values as JSON.")
def measure_agreement(
    files: tuple[Path, ...], pair_by_id: bool, ignore_subtypes: bool, as_json: bool
) -> None:
    """Measure pairwise agreement between annotators: Cohen's kappa, UAS and LAS.

    FILES have the same text, one for each annotator. Their tokens may differ, and their trees may
    be incomplete. To review the differences, see `treebank show --differing`.

    Words is the F1 of the two tokenisations. The other measures count the shared words that both
    annotators labelled or attached. Kappa is empty if both use only one label.

    \b
    Examples:
      udgraft treebank agree first.conllu second.conllu
      udgraft treebank agree treebank.conllu sample-annotated-again.conllu --by-id
    """
    from udgraft.evaluation.agreement import (
        align_shared_sentences,
        compute_agreement,
        index_by_sent_id,
    )
    from udgraft.evaluation.segments import align_segments
    from udgraft.io.files import STANDARD_STREAM, write_text
    from udgraft.report.tables import print_blocks
    from udgraft.treebank.conllu import read_conllu

    if len(files) < 2 or len({file.resolve() for file in files}) < len(files):
        raise click.UsageError("specify two or more different files")
    collect = list if files[2:] else iter  # Two files can be streamed.
    sentences = {file: collect(read_conllu(file, lenient=True)) for file in files}
    sentences_by_id = {file: index_by_sent_id(sentences[file]) for file in files if pair_by_id}
    agreements = {}
    for first, second in combinations(files, 2):
        if pair_by_id:
            segments = align_shared_sentences(sentences_by_id[first], sentences_by_id[second])
        else:
            segments = align_segments(sentences[first], sentences[second], trees=False)
        if (pair := compute_agreement(segments, not ignore_subtypes)).words.gold:
            agreements[first, second] = pair
        elif files[2:]:
            log_warning(f"has no sentence in common with {second}", first)
    if not agreements:
        raise InputError("the files have no sentence in common")
    with write_text(STANDARD_STREAM) as stream:
        if as_json:
            pairs = [_serialize_agreement(names, pair) for names, pair in agreements.items()]
            print(json.dumps(pairs, indent=2, ensure_ascii=False), file=stream)
        else:
            print_blocks(_build_agreement_tables(agreements), stream)


def _serialize_agreement(files: tuple[Path, Path], agreement: Agreement) -> dict[str, object]:
    return {
        "files": list(map(str, files)),
        **{name: asdict(measure) for name, measure in agreement.compute_measures().items()},
        "disagreements": {
            column: agreement.list_disagreements(column) for column in agreement.labels
        },
    }


def _build_agreement_tables(pairs: dict[tuple[Path, Path], Agreement]) -> Iterator[Table]:
    from udgraft.io.logging import escape_control_characters
    from udgraft.report.tables import Cell, build_table, make_number_cell

    headings = ["Measure", "Words", "Agreement", "Kappa", "Commonest disagreements"]
    for (first, second), agreement in pairs.items():
        rows: list[list[Cell | str | int]] = []
        for name, measure in agreement.compute_measures().items():
            disagreements = agreement.list_disagreements(name) if name in agreement.labels else []
            summary = ", ".join(
                f"{a}/{b} {n:,}" for a, b, n in disagreements[:_MAX_LISTED_DISAGREEMENTS]
            )
            cells = (
                make_number_cell(measure.percent, ".2f"),
                make_number_cell(measure.kappa, "z.3f"),
            )
            if measure.words or name != "XPOS":
                rows.append([name, measure.words, *cells, escape_control_characters(summary)])
        yield build_table(
            "agreement", escape_control_characters(f"{first} and {second}"), "", headings, rows
        )


def _parse_ranges(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> list[range]:
    ranges = []
    for item in (item.strip() for value in values for item in value.split(",")):
        match = _RANGE.fullmatch(item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span or not span.start:
            raise click.BadParameter(f"{item!r} is not a number from 1, or a range like 3-7")
        ranges.append(span)
    return ranges


@click.command("show")
@click.argument("file", type=options.FILE_OR_STDIN)
@click.argument("other", type=options.FILE_OR_STDIN, required=False)
@click.option(
    "-n",
    "--number",
    "numbers",
    multiple=True,
    callback=_parse_ranges,
    metavar="1,5-9",
    help="Draw these sentences of FILE, counted from 1.",
)
@click.option("--id", "ids", multiple=True, metavar="ID", help="Draw this sent_id. Repeatable.")
@click.option("--differing", is_flag=True, help="Draw only sentences on which the files differ.")
@options.ignore_subtypes_option
@options.output_option
@options.overwrite_option
def show_trees(
    file: Path,
    other: Path | None,
    numbers: list[range],
    ids: tuple[str, ...],
    differing: bool,
    ignore_subtypes: bool,
    output: Path,
    overwrite: bool,
) -> None:
    """Draw trees, or two analyses of one text with their differences marked.

    The drawing is text, unless the output's name ends in .html or .svg. Trees may be invalid or
    incomplete, and OTHER may be tokenised differently from FILE.

    In text, `*` marks a difference, `?` a missing or impossible head, `↻` a cycle, `[au]` a
    multiword token and `(tried)` an empty node. Enhanced graphs are not drawn. NO_COLOR=1 disables
    colour.

    \b
    Example:
      udgraft treebank show br_keb-ud-test.conllu -n 1-3
      udgraft treebank show gold.conllu parsed.conllu --differing -o errors.html
    """
    from udgraft.io.files import strip_compression_suffix, write_text
    from udgraft.io.outputs import guard_output
    from udgraft.report.trees import read_tree_views

    if not other and (differing or ignore_subtypes):
        raise click.UsageError("--differing and --ignore-subtypes need two files")
    options.check_single_stdin(file, other)
    suffix = Path(strip_compression_suffix(output)).suffix.lower()
    if suffix not in ("", ".txt", *_TEMPLATE_BY_SUFFIX):
        raise click.UsageError(f"cannot draw as {suffix}; name a .html, .svg or .txt file")
    files = [file, other] if other else [file]
    with guard_output(output, overwrite=overwrite, inputs=files):
        views = read_tree_views(files, numbers, ids, subtypes=not ignore_subtypes)
        if differing:
            views = _filter_differing_views(views)
        if suffix in _TEMPLATE_BY_SUFFIX:
            from udgraft.report.html import write_html

            write_html(output, _TEMPLATE_BY_SUFFIX[suffix], views=views, names=files)
            return
        with write_text(output) as stream:
            stream.writelines(f"{line}\n" for line in _format_views(views, files, stream.isatty()))


def _filter_differing_views(views: Iterable[TreeView]) -> Iterator[TreeView]:
    view_count = differing_count = 0
    for view in views:
        view_count += 1
        if view.has_differences:
            differing_count += 1
            yield view
    logger.info(f"The files differ in {differing_count:,} of {view_count:,} sentences.")


def _format_views(views: Iterable[TreeView], files: list[Path], is_terminal: bool) -> Iterator[str]:
    from udgraft.io.logging import escape_control_characters
    from udgraft.report.trees import DIFFERENCE_MARK, format_tree_lines

    def highlight_text(text: str) -> str:
        has_colour = is_terminal and not os.environ.get("NO_COLOR")
        return click.style(text, fg="red", bold=True) if has_colour else text

    for index, view in enumerate(views):
        if len(files) > 1 and index == 0:
            legend = f"Left: {files[0]}. Right: {files[1]}. {DIFFERENCE_MARK} marks a difference."
            yield from (escape_control_characters(legend), "")
        yield escape_control_characters(view.heading)
        yield escape_control_characters(view.text)
        yield from (highlight_text(escape_control_characters(error)) for error in view.errors)
        yield from format_tree_lines(view.analyses, highlight_text)
        yield ""
