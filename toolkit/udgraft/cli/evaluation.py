"""`udgraft eval`, `compare` and `errors`, which score system files against gold files."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from udgraft.cli import options
from udgraft.errors import InputError
from udgraft.evaluation.scores import METRICS

if TYPE_CHECKING:
    from udgraft.evaluation.significance import SignificanceResult

_FORMAT_BY_SUFFIX = {"": "text", ".txt": "text", ".json": "json", ".html": "html", ".htm": "html"}
_DEFAULT_EXAMPLE_COUNTS = {"text": 0, "json": 2, "html": 2}


@click.command("eval")
@click.argument("gold", type=options.FILE_OR_STDIN)
@click.argument("system", type=options.FILE_OR_STDIN)
@click.option("--json", "as_json", is_flag=True, help="Print unrounded percentages as JSON.")
@click.option(
    "--lenient",
    is_flag=True,
    help="Score the heads of SYSTEM even if they form no tree. HEAD _ or -1 is incorrect.",
)
@click.option("--subtypes", is_flag=True, help="Treat nmod:poss and nmod as different relations.")
def evaluate_system(gold: Path, system: Path, as_json: bool, lenient: bool, subtypes: bool) -> None:
    """Score a parser's output with the CoNLL 2018 metrics.

    GOLD and SYSTEM are CoNLL-U files of the same text; their token and sentence boundaries may
    differ. One of them may be - for standard input. If they have relations that are not UD
    relations, FullLAS, which compares whole relation labels, is printed too.

    In JSON, each metric has `precision`, `recall`, `f1` and, if it applies, `aligned_accuracy`;
    `non_ud_relations` lists any relations that UD does not define.

    \b
    Example:
      udgraft eval br_keb-ud-test.conllu parsed.conllu
    """
    from udgraft.evaluation import scores
    from udgraft.evaluation.segments import align_segments
    from udgraft.report.tables import Column, print_table
    from udgraft.treebank.conllu import read_conllu

    options.check_single_stdin(gold, system)
    accumulator = scores.ScoreAccumulator(subtypes)
    streams = read_conllu(gold), read_conllu(system, lenient=lenient)
    for segments in align_segments(*streams, lenient=lenient):
        accumulator.add_alignment(scores.WordAlignment(*segments))
    non_ud_relations = scores.check_ud_relations(accumulator.relations)
    metrics = (*scores.METRICS, scores.FULL_LAS) if non_ud_relations else scores.METRICS
    results = accumulator.compute_scores(metrics)
    if not results["Sentences"].gold:
        raise InputError("the gold file has no sentences to score", gold)
    if as_json:
        document = {metric: score.get_percentages() for metric, score in results.items()}
        extra_keys = {"non_ud_relations": non_ud_relations} if non_ud_relations else {}
        click.echo(json.dumps(document | extra_keys, indent=2))
        return
    headings = ("Metric", "Precision", "Recall", "F1", "Aligned")
    rows = [(m, s.precision, s.recall, s.f1, s.aligned_accuracy) for m, s in results.items()]
    print_table([Column(heading, min_width=8) for heading in headings], rows)


@click.command("compare")
@click.argument("gold", type=options.FILE_OR_STDIN)
@click.argument("baseline", metavar="A", type=options.FILE_OR_STDIN)
@click.argument("others", metavar="B...", type=options.FILE_OR_STDIN, nargs=-1, required=True)
@click.option(
    "--metric",
    "metrics",
    type=click.Choice(METRICS, case_sensitive=False),
    multiple=True,
    default=("UAS", "LAS"),
    metavar="NAME",
    help=f"One of {', '.join(METRICS)}. Repeatable. Default: UAS and LAS.",
)
@click.option(
    "--samples",
    "sample_count",
    type=click.IntRange(100, 1_000_000),
    metavar="N",
    help="Number of bootstrap samples. Default: 10,000, or 100 per comparison if that is more.",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Random seed.")
@click.option("--json", "as_json", is_flag=True, help="Print unrounded values as JSON.")
def compare_systems(
    gold: Path,
    baseline: Path,
    others: tuple[Path, ...],
    metrics: tuple[str, ...],
    sample_count: int | None,
    seed: int,
    as_json: bool,
) -> None:
    """Test whether parsers differ significantly, with a paired bootstrap.

    Each B is compared with A. Pass CoNLL-U files, or directories in which each treebank's files
    have the same name; GOLD may then be a UD release.

    File names match apart from letter case, `.gz`, `.xz` and `-ud-test`. A file without a match in
    every directory is an error, except a UD test set that no system has parsed. The pooled row adds
    up words, so large treebanks weigh more. The samples may take at most 4 GiB.

    In JSON, each item of `results` has `treebank` (null if pooled), the F1 scores `a` and `b`,
    `a_interval`, `b_interval`, `difference`, its 95% `interval`, the two-sided `p_value`, and
    `holm_p_value`, which is corrected for the number of rows of the same metric.

    \b
    Example:
      udgraft compare br_keb-ud-test.conllu teacher.conllu student.conllu
      udgraft compare data/ud parses/teacher parses/student --metric LAS
    """
    from udgraft.evaluation.significance import (
        choose_sample_count,
        compare_files,
        match_system_files,
    )

    systems = [baseline, *others]
    options.check_single_stdin(gold, *systems)
    metrics = tuple(dict.fromkeys(metrics))
    treebanks = match_system_files(gold, systems)
    sample_count = sample_count or choose_sample_count(len(treebanks) * len(others))
    results, non_ud_relations = compare_files(treebanks, metrics, sample_count, seed)
    if not as_json:
        _print_comparisons(results, systems)
        return
    records = [
        {
            "metric": result.metric,
            "treebank": result.treebank,
            "sentences": result.sentence_count,
            "system": str(systems[result.system_index]),
            "holm_p_value": result.holm_p_value,
            **asdict(result.comparison),
        }
        for result in results
    ]
    document = {
        "baseline": str(baseline),
        "samples": sample_count,
        "seed": seed,
        "results": records,
    }
    extra_keys = {"non_ud_relations": non_ud_relations} if non_ud_relations else {}
    click.echo(json.dumps(document | extra_keys, indent=2))


def _print_comparisons(results: Sequence[SignificanceResult], systems: Sequence[Path]) -> None:
    from udgraft.evaluation.significance import SIGNIFICANCE_LEVEL
    from udgraft.io.logging import escape_control_characters
    from udgraft.report.tables import Cell, CellValue, print_table

    labels = ["A", *(f"B{n}" if systems[2:] else "B" for n in range(1, len(systems)))]
    for label, path in zip(labels, systems, strict=True):
        click.echo(f"{label}: {escape_control_characters(path)}")
    click.echo()
    is_adjusted = len(results) > len({result.metric for result in results})
    rows: list[list[CellValue]] = []
    for result in results:
        comparison = result.comparison
        p_values = [comparison.p_value] + [result.holm_p_value] * is_adjusted
        direction = "better" if comparison.difference > 0 else "worse"
        rows.append(
            [
                result.metric,
                "(pooled)" if result.treebank is None else result.treebank,
                labels[result.system_index],
                result.sentence_count,
                comparison.a,
                comparison.b,
                Cell(f"{comparison.difference:+.2f}", comparison.difference),
                Cell("{:+.2f} to {:+.2f}".format(*comparison.interval), comparison.difference),
                *(Cell(f"{p:.4f}" if p >= 1e-4 else "<0.0001", p) for p in p_values),
                direction if result.holm_p_value < SIGNIFICANCE_LEVEL else "unclear",
            ]
        )
    headings = ["Metric", "Treebank", "System", "Sentences", "A", "B", "B - A", "95% interval", "p"]
    print_table([*headings, *["Holm p"] * is_adjusted, ""], rows)


@click.command("errors")
@click.argument("gold", type=options.FILE_OR_STDIN)
@click.argument("systems", metavar="SYSTEM...", nargs=-1, required=True, type=options.FILE_OR_STDIN)
@click.option(
    "--top",
    type=click.IntRange(min=1),
    default=10,
    show_default=True,
    help="Number of rows in the tables of confusions and of paths between heads.",
)
@click.option(
    "--examples",
    type=click.IntRange(0, 20),
    help="Number of example sentences for each row.  [default: 2, and 0 in text]",
)
@options.ignore_subtypes_option
@click.option("--json", "as_json", is_flag=True, help="Write every row, unrounded, as JSON.")
@options.output_option
@options.overwrite_option
def report_errors(
    gold: Path,
    systems: tuple[Path, ...],
    top: int,
    examples: int | None,
    ignore_subtypes: bool,
    as_json: bool,
    output: Path,
    overwrite: bool,
) -> None:
    """Analyse parser errors by tag, relation, arc length and confusion pair.

    Each SYSTEM has the text of GOLD. Its tokens may differ, and its heads need not form trees.
    The output is text, unless its file name ends in .html or .json.

    The tables, by their JSON keys, are `tags` and `relations` (precision, recall and F1),
    `gold_relations`, `arc_lengths`, `tag_confusions`, `relation_confusions`, `head_links` (the gold
    path between the correct and the predicted head) and `faults` (words that one side lacks, or
    that have no head). Each row has `label`, the `words` that are most often wrong, `examples`, and
    the counts of each of the `systems`. An HTML page has at most 100 rows a table, and draws at
    most 4,000 words of examples.

    \b
    Examples:
      udgraft errors gold.conllu parsed.conllu
      udgraft errors gold.conllu teacher.conllu student.conllu -o errors.html
    """
    from udgraft.evaluation.error_analysis import ErrorAnalysis
    from udgraft.io.files import strip_compression_suffix
    from udgraft.io.outputs import guard_output
    from udgraft.report.errors import ErrorReport
    from udgraft.treebank.conllu import read_conllu

    suffix = Path(strip_compression_suffix(output)).suffix.lower()
    if suffix not in _FORMAT_BY_SUFFIX:
        raise click.UsageError(f"--output has the suffix {suffix}; expected .html, .json or .txt")
    if as_json and _FORMAT_BY_SUFFIX[suffix] == "html":
        raise click.UsageError(f"--json conflicts with the HTML file --output {output}")
    options.check_single_stdin(gold, *systems)
    output_format = "json" if as_json else _FORMAT_BY_SUFFIX[suffix]
    with guard_output(output, overwrite=overwrite, inputs=[gold, *systems]):
        if not (gold_sentences := list(read_conllu(gold))):
            raise InputError("the gold file has no sentences to score", gold)
        analysis = ErrorAnalysis(
            gold_sentences,
            [read_conllu(system, lenient=True) for system in systems],
            subtypes=not ignore_subtypes,
            max_examples=_DEFAULT_EXAMPLE_COUNTS[output_format] if examples is None else examples,
        )
        names = [system.name for system in systems]
        if output_format == "json" or len(set(names)) < len(names):
            names = list(map(str, systems))
        report = ErrorReport(analysis, str(gold), names, top)
        writers = {"text": report.write_text, "json": report.write_json, "html": report.write_html}
        writers[output_format](output)
