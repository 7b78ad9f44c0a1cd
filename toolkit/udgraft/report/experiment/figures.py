"""The plots of an experiment's report. They include Figures 8, 12 and 13 of Mao et al. (2025)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator
from numpy.typing import NDArray

from udgraft.experiment.results import Results, SubwordCoverage, System, TestSet
from udgraft.report.experiment.scores import (
    ATTACHMENT_METRICS,
    ScoreIndex,
    TestSetGroup,
    filter_by_language,
)
from udgraft.treebank.typology import Typology

# In inches. Three panels fill the page width; one fits a phone or a column of a paper.
PANEL_WIDTH, PANEL_HEIGHT, LEGEND_ROW_HEIGHT = 3.5, 1.75, 0.19
MAX_MAP_SIZE = (8, 5.5)
LEGEND_WIDTH = 48  # characters
MAX_BAR_LABELS = 70
MAX_ANNOTATED_ROWS = 24  # A larger coverage matrix gets a colour bar instead of cell values.
MAX_MAP_NAMES = 45  # A larger map labels source languages by code.

# The colour-blind-safe palette of Okabe and Ito.
BLUE, ORANGE, GREY, DARK_GREY = "#0072b2", "#d55e00", "#9aa39f", "#57615c"
_ARM_COLORS = (BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_ARM_MARKERS = "os^Dv"
_GROUP_COLORS = {"Zero": ORANGE, "Few": BLUE, "Other": GREY}
_MAP_STYLES = {
    "zero-shot": ("s", ORANGE), "few-shot": ("P", BLUE), "high-resource": ("D", "k"),
    "source": ("o", GREY),
}  # fmt: skip


@dataclass(frozen=True)
class Plot:
    name: str  # the file stem, before sanitising
    alt_text: str
    figure: Figure


def plot_curves(scores: ScoreIndex) -> Iterator[Plot]:
    """Yield the UAS and LAS test curves of the primary systems, for each target test set."""
    for test_set in scores.test_sets["Zero"] + scores.test_sets["Few"]:
        if curves := _collect_curves(scores, test_set, scores.primary_systems):
            figure, panels = _create_panels(test_set.name, ATTACHMENT_METRICS)
            styles = [_get_line_style(scores, system) for system in curves]
            for column, axes in enumerate(panels, 1):
                lines = _draw_curves(axes, [c[:, [0, column]] for c in curves.values()], styles)
            _add_legend(figure, dict(zip(map(scores.get_label, curves), lines, strict=True)))
            yield Plot(f"curves-{test_set.name}", f"Test curves on {test_set.name}", figure)


def plot_curves_by_amount(scores: ScoreIndex) -> Iterator[Plot]:
    """Yield the UAS test curves of each sweep, with darker lines for larger amounts."""
    for test_set in scores.test_sets["Zero"] + scores.test_sets["Few"]:
        for arm, systems in scores.sweeps.items():
            if len(curves := _collect_curves(scores, test_set, systems)) < 2:
                continue
            figure, (axes,) = _create_panels(f"{test_set.name}, {arm}", ["UAS"])
            amounts = sorted({system.amount or 0 for system in curves})
            styles = [_get_line_style(scores, system) for system in curves]
            for system, style in zip(curves, styles, strict=True):
                darkness = (amounts.index(system.amount or 0) + 1) / len(amounts)
                style["color"] = [
                    np.interp(darkness, [0, 0.6, 1], [0.6 + 0.4 * channel, channel, 0.35 * channel])
                    for channel in to_rgb(style["color"])
                ]
            lines = _draw_curves(axes, [curve[:, :2] for curve in curves.values()], styles)
            _add_legend(figure, dict(zip(map(scores.get_label, curves), lines, strict=True)))
            alt_text = f"Test curves of {arm} on {test_set.name}, by amount"
            yield Plot(f"curves-{test_set.name}-{arm}", alt_text, figure)


def _collect_curves(
    scores: ScoreIndex, test_set: TestSet, systems: Sequence[System]
) -> dict[System, NDArray[np.float64]]:
    systems = filter_by_language(systems, test_set.language.code)
    return {s: np.array(c) for s in systems if (c := scores.get_mean_curve(s, test_set.name))}


def _draw_curves(
    axes: Axes, curves: list[NDArray[np.float64]], styles: list[dict[str, Any]]
) -> list[Artist]:
    """Draw `curves`, each with shape (points, 2) of updates and scores, and mark their maxima."""
    lines: list[Artist] = []
    for curve, style in zip(curves, styles, strict=True):
        best = [int(curve[:, 1].argmax())]
        lines += axes.plot(*curve.T, linewidth=1.3, markersize=4, markevery=best, **style)
    # The y range ignores the first quarter of training, whose low scores would hide differences.
    low = min(curve[curve[:, 0] >= curve[-1, 0] / 4, 1].min() for curve in curves)
    high = max(curve[:, 1].max() for curve in curves)
    y_range = max(high - low, 1)
    axes.set_ylim(max(low - y_range / 3, axes.get_ylim()[0]), high + y_range / 15)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.figure.axes[-1].set_xlabel("updates")
    return lines


def plot_amounts(scores: ScoreIndex) -> Iterator[Plot]:
    """Yield the scores by number of synthetic trees, for each aggregate and target test set."""
    swept = [system for systems in scores.sweeps.values() for system in systems if system.amount]
    for group in scores.aggregates:
        if len(group.test_sets) > 1:
            yield from _plot_group_amounts(scores, group, [s for s in swept if not s.alone])
    for test_set in scores.test_sets["Zero"] + scores.test_sets["Few"]:
        systems = filter_by_language(swept, test_set.language.code)
        yield from _plot_group_amounts(scores, TestSetGroup.from_test_set(test_set), systems)


def _plot_group_amounts(
    scores: ScoreIndex, group: TestSetGroup, systems: list[System]
) -> Iterator[Plot]:
    series: dict[str, list[System]] = {}
    for system in systems:
        if scores.is_scored(system, *group.test_sets):
            series.setdefault(system.arm + (", alone" if system.alone else ""), []).append(system)
    if not series:
        return
    figure, panels = _create_panels(group.name, ATTACHMENT_METRICS)
    lines: dict[str, Artist] = {}
    for metric, axes in zip(ATTACHMENT_METRICS, panels, strict=True):
        if (mean := scores.get_mean(scores.reference, group, metric)) is not None:
            lines[scores.get_label(scores.reference)] = axes.axhline(mean, color="k", linewidth=1)
        for label, members in series.items():
            points = [(s.amount, *y) for s in members if (y := scores.get_score(s, group, metric))]
            amounts, means, deviations = np.array(points, float).reshape(-1, 3).T
            style = _get_line_style(scores, members[0])
            (lines[label],) = axes.plot(amounts, means, markersize=4, **style)
            axes.vlines(amounts, means - deviations, means + deviations, style["color"], lw=0.8)
    ticks = sorted({system.amount or 0 for system in systems})
    panels[-1].set(xscale="log", xlabel="synthetic trees per language")
    panels[-1].set_xticks(ticks, [f"{amount:,}" for amount in ticks])
    panels[-1].xaxis.set_minor_locator(NullLocator())
    _add_legend(figure, lines)
    alt_text = f"Scores on {group.name} by the amount of synthetic trees"
    yield Plot(f"amounts-{group.name}", alt_text, figure)


def plot_folds(scores: ScoreIndex) -> Iterator[Plot]:
    """Yield a box plot of the LAS over folds, for each cross-validated test set."""
    for test_set in (test_set for test_set in scores.target_test_sets if test_set.fold_sizes):
        by_system = {
            s: f for s in scores.primary_systems if (f := scores.get_fold_scores(s, test_set))
        }
        figure = Figure(figsize=(1.4 * PANEL_WIDTH, 1 + 0.4 * len(by_system)))
        axes = figure.add_subplot(title=test_set.name, xlabel="LAS")
        for y, (system, values) in enumerate(by_system.items()):
            color = _get_line_style(scores, system)["color"]
            low, q1, median, q3, high = np.percentile(values, [0, 25, 50, 75, 100])
            axes.hlines(y, low, high, color, linewidth=0.8)
            axes.barh(y, q3 - q1, 0.55, q1, color=color, alpha=0.2)
            axes.vlines(median, y - 0.275, y + 0.275, color)
            axes.plot(values, y + np.linspace(-0.15, 0.15, len(values)), ".", color=color)
        axes.set_yticks(range(len(by_system)), map(scores.get_label, by_system))
        axes.use_sticky_edges = False
        axes.invert_yaxis()
        yield Plot(f"folds-{test_set.name}", f"LAS over the folds of {test_set.name}", figure)


def _get_line_style(scores: ScoreIndex, system: System) -> dict[str, Any]:
    """Return matplotlib line properties for `system`. An arm has the same colour in every plot."""
    if system in (scores.teacher, scores.reference):
        return {"color": "k" if system == scores.reference else GREY, "marker": "o"}
    control_arms = {control.arm for control in (scores.teacher, scores.reference) if control}
    arms = sorted(scores.arms, key=control_arms.__contains__)
    marker_index, color_index = divmod(arms.index(system.arm), len(_ARM_COLORS))
    return {
        "color": _ARM_COLORS[color_index],
        "marker": _ARM_MARKERS[marker_index % len(_ARM_MARKERS)],
        "linestyle": "--" if system.alone else "-",
        "markerfacecolor": "w" if system.alone else "auto",
    }


def _create_panels(title: str, metrics: Sequence[str]) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(PANEL_WIDTH, 0.6 + PANEL_HEIGHT * len(metrics)))
    panels = list(figure.subplots(len(metrics), sharex=True, squeeze=False)[:, 0])
    panels[0].set_title(title)
    for axes, metric in zip(panels, metrics, strict=True):
        axes.set_ylabel(metric)
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.grid(axis="y", color="#e6eae8")
    return figure, panels


def _add_legend(figure: Figure, lines: dict[str, Artist]) -> None:
    column_count = max(1, LEGEND_WIDTH // (6 + max(map(len, lines))))
    row_count = -(-len(lines) // column_count)
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW_HEIGHT * row_count)
    figure.legend(
        list(lines.values()), list(lines), loc="outside lower center", ncols=column_count,
        fontsize=8, columnspacing=1, handlelength=1.8, handletextpad=0.5,
    )  # fmt: skip


def plot_differences(scores: ScoreIndex) -> Iterator[Plot]:
    """Yield each primary system's difference from the reference by treebank, last arm first."""
    for system in reversed(scores.primary_systems if scores.test_sets["Other"] else []):
        if system in (scores.reference, scores.teacher):
            continue
        differences = {}
        for test_set in scores.results.test_sets:
            group, pair = TestSetGroup.from_test_set(test_set), (scores.reference, system)
            means = [[scores.get_mean(s, group, m) for m in ATTACHMENT_METRICS] for s in pair]
            if not np.isnan(difference := np.diff(np.array(means, float), axis=0)[0]).any():
                differences[test_set] = difference
        if differences:
            label = scores.get_label(system)
            title = f"{label} minus {scores.get_label(scores.reference)}"
            figure = _draw_differences(title, differences)
            yield Plot(f"differences-{label}", f"{title}, by treebank", figure)


def _draw_differences(title: str, differences: dict[TestSet, NDArray[np.float64]]) -> Figure:
    test_sets = sorted(differences, key=lambda t: (t.training_sentence_count, -differences[t][0]))
    figure = Figure(figsize=(min(11, 3 + 0.25 * len(test_sets)), 5.6))
    panels = figure.subplots(len(ATTACHMENT_METRICS), sharex=True)
    panels[0].set_title(title)
    sizes = [test_set.training_sentence_count for test_set in test_sets]
    colors = [_GROUP_COLORS[test_set.group] for test_set in test_sets]
    positions = np.arange(len(test_sets))
    bar_width = min(12, 0.7 * 72 * (figure.get_figwidth() - 1.5) / len(test_sets))  # in points
    columns = np.transpose([differences[test_set] for test_set in test_sets])
    for axes, metric, heights in zip(panels, ATTACHMENT_METRICS, columns, strict=True):
        axes.vlines(positions, 0, heights, colors, linewidth=bar_width)  # much faster than `bar`
        axes.axhline(0, color="k", linewidth=0.6)
        axes.set(ylabel=f"{metric} difference", xlim=(-1, len(test_sets)))
        axes.tick_params(bottom=False)
        if 0 < sizes.count(0) < len(sizes):
            axes.axvline(sizes.count(0) - 0.5, color="k", linestyle="--", linewidth=0.8)
        size_axes = axes.twinx()
        size_axes.plot(positions, sizes, color="k", linewidth=1)
        size_axes.set_yscale("symlog", linthresh=10)
        size_axes.set(ylabel="training sentences", ylim=(0, 1.5 * max(*sizes, 10)))
        size_axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        size_axes.spines["right"].set_visible(True)
    _label_bars(panels[-1], test_sets)
    return figure


def _label_bars(axes: Axes, test_sets: list[TestSet]) -> None:
    """Label every bar or, above `MAX_BAR_LABELS`, those of target languages, with leader lines."""
    axes.set_xticks([])
    count = len(test_sets)
    indices = [i for i, t in enumerate(test_sets) if count <= MAX_BAR_LABELS or t.group != "Other"]
    indices = indices[:MAX_BAR_LABELS]
    # Labels are at least `spacing` apart, and the last one stays within the axes.
    spacing = max(1, count / MAX_BAR_LABELS)
    steps = spacing * np.arange(len(indices))
    offsets = np.minimum(np.maximum.accumulate(indices - steps), count - spacing * len(indices))
    for index, x in zip(indices, offsets + steps, strict=True):
        color = (_GROUP_COLORS | {"Other": DARK_GREY})[test_sets[index].group]
        leader = {"arrowstyle": "-", "color": color, "linewidth": 0.5, "relpos": (0.5, 1)}
        axes.annotate(
            test_sets[index].name, (index, 0), (x, -0.1), xycoords=axes.get_xaxis_transform(),
            rotation=90, ha="center", va="top", fontsize=8, color=color,
            arrowprops=leader | {"shrinkB": 0, "patchA": None},
        )  # fmt: skip


def plot_coverage(coverage: SubwordCoverage) -> Plot:
    count, fractions = len(coverage.names), np.array(coverage.fractions)
    size = count * (0.34 if count <= MAX_ANNOTATED_ROWS else 0.14)
    margin = 0.3 + 0.065 * max(map(len, coverage.names))
    figure = Figure(figsize=(size + margin + 0.8, size + margin))
    axes = figure.add_subplot()
    image = axes.imshow(fractions, "Greens", vmin=0, vmax=1, interpolation="none", aspect="auto")
    axes.set_xticks(range(count), coverage.names, rotation=90, fontsize=8)
    axes.set_yticks(range(count), coverage.names, fontsize=8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    if count <= MAX_ANNOTATED_ROWS:
        for (y, x), fraction in np.ndenumerate(fractions):
            text, color = f"{fraction:.2f}", "w" if fraction > 0.6 else "k"
            axes.text(x, y, text, ha="center", va="center", size=7, color=color, in_layout=False)
    else:
        figure.colorbar(image, shrink=0.4, anchor=(0, 1), pad=0.02)
    return Plot("coverage", "The subword coverage matrix", figure)


def plot_typology(results: Results, typology: Typology) -> Plot:
    """Return a t-SNE map of the distances in `typology`, with coordinates in inches."""
    from sklearn.manifold import TSNE

    languages = typology.languages
    points = TSNE(
        metric="precomputed", init="random", method="exact", random_state=0,
        perplexity=min(15, max(2, len(languages) / 4)), learning_rate=10,
    ).fit_transform(typology.distances)  # fmt: skip
    width, height = np.multiply(MAX_MAP_SIZE, min(1, 0.4 + len(languages) / 80))
    points = (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-9) * (width, height)
    figure = Figure(figsize=(width + 1.8, height + 0.8))
    axes = figure.add_subplot(xlim=(-0.9, width + 0.9), ylim=(-0.25, height + 0.25))
    axes.set_axis_off()
    roles = np.array([results.languages.get(language, "source") for language in languages])
    for role, (marker, color) in _MAP_STYLES.items():
        if role in roles:
            axes.plot(*points[roles == role].T, marker, color=color, label=role)
    figure.legend(loc="outside lower center", ncols=len(_MAP_STYLES), frameon=True, handletextpad=0)
    boxes = [(x, y, 0.1) for x, y in points]
    for index in np.argsort(roles == "source", kind="stable"):
        language, is_source = languages[index], roles[index] == "source"
        text = language.code if is_source and len(languages) > MAX_MAP_NAMES else language.name
        color = DARK_GREY if is_source else _MAP_STYLES[roles[index]][1]
        x, y = _choose_label_position(points[index], 0.07 * len(text), np.array(boxes))
        boxes.append((x, y, 0.07 * len(text)))
        axes.text(x, y, text, ha="center", va="center", size=8.5, color=color, in_layout=False)
    return Plot("typology", "A map of the languages by syntax and descent", figure)


def _choose_label_position(
    point: NDArray[np.float64], width: float, boxes: NDArray[np.float64], height: float = 0.14
) -> NDArray[np.float64]:
    """Return the label centre around `point` that overlaps least with the (x, y, width) `boxes`."""
    directions = [(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1)]
    centers = point + np.multiply(directions, (width / 2 + 0.09, height))
    x_overlaps = (boxes[:, 2] + width) / 2 - abs(boxes[:, 0] - centers[:, :1])
    y_overlaps = height - abs(boxes[:, 1] - centers[:, 1:])
    return centers[(np.maximum(x_overlaps, 0) * np.maximum(y_overlaps, 0)).sum(axis=1).argmin()]
