"""The tables of an experiment's report: scores, regression, set-up and provenance."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from udgraft.evaluation.scores import METRICS
from udgraft.evaluation.significance import SIGNIFICANCE_LEVEL, Comparison
from udgraft.experiment.results import Results, System
from udgraft.io.logging import format_duration
from udgraft.report.experiment.published import PublishedTable
from udgraft.report.experiment.scores import ATTACHMENT_METRICS, ScoreIndex, TestSetGroup
from udgraft.report.regression import regression_table
from udgraft.report.tables import Cell, CellValue, Column, Row, Table, build_table, make_number_cell

STRICT_SIGNIFICANCE_LEVEL = 0.01
MAIN_MEASURES = (*ATTACHMENT_METRICS, "Rest")
PIPELINE_METRICS = ("Tokens", "Words", "Sentences", "UPOS", "UFeats", "Lemmas", "UAS", "LAS")
REST_NOTE = "The mean of UPOS, UFeats, Lemmas and LAS, or of those that a system predicts."
COVERAGE_NOTE = "The fraction of the row's subword types that also occur in the column."


class _RowKey(NamedTuple):
    group: TestSetGroup
    measure: str
    block: str  # A horizontal rule separates rows of different blocks.


def format_marks_note(scores: ScoreIndex) -> str:
    return (
        f"Against {scores.get_label(scores.reference)}, △ is better and ▽ is worse at "
        f"p ≤ {SIGNIFICANCE_LEVEL}, and ▲ and ▼ at p ≤ {STRICT_SIGNIFICANCE_LEVEL} (paired "
        "bootstrap, each cell tested separately)."
    ) + " Scores are means over seeds, ± their standard deviation." * (scores.seed_count > 1)


def build_score_table(
    scores: ScoreIndex,
    measure: str,
    systems: Sequence[System],
    published: Sequence[PublishedTable] = (),
) -> Table:
    """Return `measure` for `systems` on each target test set and each aggregate."""
    keys = [
        _RowKey(TestSetGroup.from_test_set(test_set), measure, test_set.group)
        for test_set in scores.target_test_sets
    ]
    keys += [_RowKey(group, measure, "pooled") for group in scores.aggregates]
    note = format_marks_note(scores) if measure in ATTACHMENT_METRICS else REST_NOTE
    return _build_system_table(scores, measure.lower(), measure, note, keys, systems, published)


def build_amount_tables(
    scores: ScoreIndex, published: Sequence[PublishedTable] = ()
) -> list[Table]:
    swept = [system for systems in scores.sweeps.values() for system in systems]
    systems = list(dict.fromkeys([scores.reference, *swept]))
    tables = [build_score_table(scores, m, systems, published) for m in MAIN_MEASURES if swept]
    is_collapsed = not published
    return [
        replace(
            t, name=f"amounts-{t.name}", title=f"{t.title} by amount", is_collapsed=is_collapsed
        )
        for t in tables
    ]


def build_other_treebank_table(scores: ScoreIndex, metric: str) -> Table:
    keys = [_RowKey(TestSetGroup.from_test_set(t), metric, "") for t in scores.test_sets["Other"]]
    name, title = f"other-{metric.lower()}", f"{metric} on each other treebank"
    table = _build_system_table(
        scores, name, title, format_marks_note(scores), keys, scores.systems
    )
    return replace(table, is_collapsed=True)


def build_pipeline_table(scores: ScoreIndex, published: Sequence[PublishedTable] = ()) -> Table:
    keys = _list_row_keys(scores, PIPELINE_METRICS)
    title = "From raw text to trees"
    note = (
        f"F1; a blank is not predicted, and only UAS and LAS get marks. {format_marks_note(scores)}"
    )
    systems = scores.primary_systems
    return _build_system_table(scores, "pipeline", title, note, keys, systems, published)


def build_curve_table(
    scores: ScoreIndex, metric: str, published: Sequence[PublishedTable] = ()
) -> Table:
    """Return the last and the best `metric` of each test curve, and their difference."""
    measures = (f"last {metric}", f"best {metric}", f"{metric} gap")

    def build_cells(scores: ScoreIndex, key: _RowKey, systems: Sequence[System]) -> list[Cell]:
        cells = []
        for system in systems:
            points = scores.get_mean_curve(system, key.group.name)
            curve = [getattr(point, metric.lower()) for point in points]
            values = (curve[-1], max(curve), curve[-1] - max(curve)) if curve else [None] * 3
            cells.append(make_number_cell(values[measures.index(key.measure)]))
        return cells

    keys, systems = _list_row_keys(scores, measures), scores.systems
    name, title = f"curves-{metric.lower()}", f"Last and best {metric} during training"
    note = "Best is an oracle score, selected on the test set. The gap is last minus best."
    return _build_system_table(scores, name, title, note, keys, systems, published, build_cells)


def _list_row_keys(scores: ScoreIndex, measures: Sequence[str]) -> list[_RowKey]:
    pairs = product(scores.target_test_sets, measures)
    return [_RowKey(TestSetGroup.from_test_set(t), measure, t.name) for t, measure in pairs]


def _get_significance_mark(comparison: Comparison | None) -> str:
    if comparison is None or comparison.p_value > SIGNIFICANCE_LEVEL:
        return ""
    marks = "△▲" if comparison.difference > 0 else "▽▼"
    return marks[comparison.p_value <= STRICT_SIGNIFICANCE_LEVEL]


def _build_score_cells(scores: ScoreIndex, key: _RowKey, systems: Sequence[System]) -> list[Cell]:
    cells = []
    for system in systems:
        mean, deviation = scores.get_score(system, key.group, key.measure) or (None, None)
        comparison = None
        if key.measure in ATTACHMENT_METRICS:
            comparison = scores.compare_systems(scores.reference, system, key.group, key.measure)
        mark = _get_significance_mark(comparison)
        cells.append(replace(make_number_cell(mean), standard_deviation=deviation, mark=mark))
    rounded = {float(cell.text) for cell in cells if cell.text}
    best = f"{max(rounded):.1f}" if len(rounded) > 1 else None
    return [replace(cell, is_best=cell.text == best) for cell in cells]


def _build_system_table(
    scores: ScoreIndex,
    name: str,
    title: str,
    note: str,
    keys: Sequence[_RowKey],
    systems: Sequence[System],
    published: Sequence[PublishedTable] = (),
    build_cells: Callable[[ScoreIndex, _RowKey, Sequence[System]], list[Cell]] = _build_score_cells,
) -> Table:
    """Return a table with the columns of `systems` and then `published`, without empty rows."""
    pairs = [(key, build_cells(scores, key, systems)) for key in keys]
    pairs = [(key, cells) for key, cells in pairs if any(cell.text for cell in cells)]
    published = [p for p in published if any(p.get_cells(k.group, k.measure) for k, _ in pairs)]
    key_count = 2 if len({key.measure for key in keys}) > 1 else 1
    columns = [Column("Test set"), Column("Measure")][:key_count]
    columns += [Column(scores.get_label(s), "This run" if published else "") for s in systems]
    for table in published:
        columns += table.columns
        note += f" From {table.source}. {table.note}"
    rows = []
    for index, (key, cells) in enumerate(pairs):
        for table in published:
            cells += table.get_cells(key.group, key.measure) or [Cell()] * len(table.systems)
        key_cells = [Cell(key.group.name), Cell(key.measure)][:key_count]
        rows.append(Row(key_cells + cells, has_top_rule=key.block != pairs[index - 1][0].block))
    return Table(name, title, note, columns, rows, key_count)


def build_fold_table(scores: ScoreIndex) -> Table:
    rows, systems = [], scores.primary_systems
    for test_set in scores.target_test_sets:
        by_system = [scores.get_fold_scores(system, test_set) for system in systems]
        for fold, size in enumerate(test_set.fold_sizes):
            cells = [Cell(test_set.name), *(make_number_cell(n, ",") for n in (fold + 1, size))]
            cells += [make_number_cell(las[fold] if las else None) for las in by_system]
            rows.append(Row(cells, has_top_rule=not fold))
    columns = list(map(Column, ["Test set", "Fold", "Sentences", *map(scores.get_label, systems)]))
    return Table(
        "folds", "LAS on each fold", "The other tables pool the folds.", columns, rows, 3, True
    )


def build_factor_table(scores: ScoreIndex) -> Table:
    """Return the regression of each system's mean score, on each test set, on its factors."""
    levels, test_sets = scores.results.factors, scores.target_test_sets
    systems = [system for system in scores.primary_systems if system.arm in levels]
    grid = scores.results.recipe.grid
    references = {factor: next(iter(settings)) for factor, settings in grid.items() if settings}
    for system in systems:
        references = levels[system.arm] | references
    # `regression_table` uses the first level of each factor as its reference.
    systems.sort(key=lambda s: sum(references[f] != level for f, level in levels[s.arm].items()))
    rows = []
    for system, test_set in product(systems, test_sets):
        factors = references | levels[system.arm]
        if len(test_sets) > 1:
            factors["test set"] = test_set.name
        group = TestSetGroup.from_test_set(test_set)
        means = {metric: scores.get_mean(system, group, metric) for metric in ATTACHMENT_METRICS}
        rows.append((factors, {metric: mean for metric, mean in means.items() if mean is not None}))
    return regression_table(rows)


def build_coverage_table(results: Results) -> Table:
    names, fractions = results.coverage
    rows: list[list[CellValue]] = [
        [name, *(make_number_cell(fraction, ".2f") for fraction in row)]
        for name, row in zip(names, fractions, strict=True)
    ]
    return build_table("coverage", "Shared subwords", COVERAGE_NOTE, ["Text", *names], rows, True)


def build_setup_tables(scores: ScoreIndex) -> Iterator[Table]:
    """Yield the tables of the systems, the test sets and the synthetic treebanks."""
    rows: list[Sequence[CellValue]] = []
    for system, runs in scores.runs.items():
        low, high = min(run.updates for run in runs), max(run.updates for run in runs)
        updates = high if low == high else f"{low:,} to {high:,}"
        rows.append([scores.get_label(system), system.method, system.amount, len(runs), updates])
    note = "Trees are per language. A student's updates exclude its teacher's."
    headings = ["System", "Method", "Trees asked for", "Seeds", "Updates"]
    yield build_table("systems", "Systems", note, headings, rows)

    rows = []
    for test_set in scores.target_test_sets + scores.test_sets["Other"]:
        if scored := [
            system for system in scores.systems if scores.is_scored(system, test_set.name)
        ]:
            counts = scores.runs[scored[0]][0].counts[test_set.name]
            sizes = len(counts), int(counts[:, METRICS.index("UAS"), 1].sum())
            rows.append([test_set.name, test_set.group, *sizes, test_set.training_sentence_count])
    note = "The size of each scored test set, and of its treebank's training set, used or not."
    headings = ["Test set", "Group", "Sentences", "Words", "Training sentences"]
    yield build_table("test-sets", "Test sets", note, headings, rows, True)

    rows = [(each.language_code, each.arm, each.tree_count) for each in scores.results.synthetic]
    note = "Generated with the first seed. A small corpus gives fewer trees than requested."
    headings = ["Language", "Arm", "Trees"]
    yield build_table("synthetic", "Synthetic treebanks", note, headings, rows, True)


def build_provenance_tables(results: Results) -> Iterator[Table]:
    """Yield the only tables with paths and timings, which may differ between equal runs."""
    settings = _flatten_settings(results.recipe.model_dump(mode="json"))
    versions, checksums = sorted(results.versions.items()), sorted(results.checksums.items())
    stages = [
        (s.name, Cell(format_duration(s.seconds), s.seconds), s.rank_count) for s in results.stages
    ]
    total = f"In total, {format_duration(sum(stage.seconds for stage in results.stages))}."
    yield build_table("provenance-recipe", "Recipe", "", ["Setting", "Value"], settings, True)
    yield build_table("provenance-versions", "Versions", "", ["Package", "Version"], versions, True)
    yield build_table("provenance-inputs", "Checksums", "", ["Input", "SHA-256"], checksums, True)
    headings = ["Stage", "Time", "Ranks"]
    yield build_table("provenance-stages", "Stage times", total, headings, stages, True)


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, json.dumps(value, ensure_ascii=False)
