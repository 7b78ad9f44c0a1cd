"""The learning curve of `udgraft refine`, as a table and as an HTML page."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from udgraft.evaluation.cross_validation import MIN_SENTENCE_COUNT
from udgraft.report.html import write_html
from udgraft.report.plots import render_svg, use_plot_style
from udgraft.report.tables import Cell, CellValue, Table, build_table, make_number_cell
from udgraft.workflows.refinement_state import RefinementState, RoundRecord

_HEADINGS = (
    *("Round", "Sentences", "Words", "Words scored"),
    *("LAS before", "LAS after", "95% interval", "UAS", "UPOS"),
)


def build_curve_table(state: RefinementState) -> Table:
    """Return a row for each finished round of `state`, of which there is at least one."""
    rounds = state.finished_rounds
    note = "Scored by cross-validation on the corrections, with their own word boundaries."
    if not (score := rounds[-1].score):
        note = f"A score needs at least {MIN_SENTENCE_COUNT} checked sentences."
    elif (las := score.metrics["LAS"]).before > las.interval[1]:
        note += (
            " Training lowered the score, which suggests that similar constructions are annotated "
            "differently. Review the corrections, and run refine again."
        )
    if score and score.is_conservative:
        note += (
            " The student trained on synthetic trees of these sentences, so the scored models "
            "start from the teacher."
        )
    return build_table("", state.language.name, note, _HEADINGS, map(_build_row, rounds))


def write_refinement_page(path: Path, states: Sequence[RefinementState]) -> None:
    """Write the page of the `states`, each of which has a finished round."""
    write_html(
        path,
        "refinement.html",
        states=states,
        build_curve_table=build_curve_table,
        plot_curve=_plot_curve,
        get_link=lambda target: target.exists() and target.relative_to(path.parent).as_posix(),
    )


def _build_row(record: RoundRecord) -> list[CellValue]:
    row: list[CellValue] = [str(record.number), record.sentence_count, record.word_count]
    if not record.score:
        return row + [None] * (len(_HEADINGS) - len(row))
    las, uas, upos = (record.score.metrics[name] for name in ("LAS", "UAS", "UPOS"))
    return [
        *row,
        record.score.word_count,
        *map(make_number_cell, (las.before, las.after)),
        Cell("{:.0f} to {:.0f}".format(*las.interval), las.after),
        *map(make_number_cell, (uas.after, upos.after)),
    ]


def _plot_curve(rounds: Sequence[RoundRecord]) -> str:
    """Return an SVG plot of LAS against checked words, for the `rounds` that have a score."""
    points = sorted(
        ((record.word_count, record.score.metrics["LAS"]) for record in rounds if record.score),
        key=lambda point: point[0],
    )
    words, scores = [count for count, _ in points], [las for _, las in points]
    with use_plot_style():
        figure = Figure(figsize=(5.2, 2.8))
        axes = figure.add_subplot(xlabel="checked words", ylabel="LAS", ylim=(0, 100))
        lows, highs = zip(*(s.interval for s in scores), strict=True)
        axes.vlines(words, lows, highs, "#9cc4b4", lw=4)
        axes.plot(words, [s.after for s in scores], "o-", color="#1f6f54", label="after training")
        axes.plot(words, [s.before for s in scores], ".--", color="#57615c", label="before")
        axes.set_xlim(0, 1.08 * max(words))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.grid(axis="y", color="#e4e8e6")
        figure.legend(loc="outside upper left", ncols=2)
        return render_svg(figure)
