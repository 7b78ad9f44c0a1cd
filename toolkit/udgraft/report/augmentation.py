"""The report of an augmentation run: a verdict, counts and sample trees for each language."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from udgraft.em.model import IterationMetrics
from udgraft.io.logging import escape_control_characters
from udgraft.report.html import write_html
from udgraft.report.plots import render_svg, use_plot_style
from udgraft.report.tables import Table, build_table
from udgraft.report.verdict import Verdict, build_verdict
from udgraft.text.orthography import Orthography, describe_orthography
from udgraft.treebank.annotation import ConfidenceStatistics
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.sentence import Sentence
from udgraft.workflows.augment import AugmentationPlan, LanguageResult

SAMPLE_TREE_COUNT = 6
MAX_SAMPLE_WORDS = 16  # Longer sentences overflow the page width.


@dataclass
class LanguageSummary:
    result: LanguageResult
    verdict: Verdict
    samples: list[Sentence] = field(default_factory=list)
    statistics: ConfidenceStatistics = field(default_factory=ConfidenceStatistics)

    def __post_init__(self) -> None:
        for sentence in read_conllu(self.result.treebank):
            self.statistics.add_sentence(sentence)
            # The treebank is in random order, so its first trees are an unbiased sample.
            self.samples.append(sentence)
            self.samples.sort(key=lambda sample: len(sample.rows) > MAX_SAMPLE_WORDS)
            del self.samples[SAMPLE_TREE_COUNT:]

    @property
    def projected_count(self) -> int:
        """Return the number of trees whose sentence had a translation."""
        return self.result.alignment_counts["to_grow"] if self.result.alignment_counts else 0

    @property
    def orthography(self) -> list[str]:
        fields = self.result.text_counts.get("orthography", {})
        return describe_orthography(Orthography.model_validate(fields))


def write_augmentation_page(
    path: Path, results: Sequence[LanguageResult], plan: AugmentationPlan
) -> list[Table | str]:
    """Write the report of `results` to `path`, and return its summary for the terminal."""
    summaries = [LanguageSummary(result, build_verdict(result, plan)) for result in results]
    write_html(
        path,
        "augmentation.html",
        summaries=summaries,
        teachers={result.teacher.settings.encoder: result.teacher for result in results},
        recipe=plan.recipe,
        is_on_sample=plan.is_on_sample,
        plot_likelihood=_plot_likelihood,
    )
    headings = ("Language", "Trees", "With a translation", "Words", "Estimated LAS", "Quality")
    rows = [
        (
            summary.result.language.name,
            summary.statistics.tree_count,
            summary.projected_count,
            summary.statistics.word_count,
            summary.verdict.estimate,
            summary.verdict.grade,
        )
        for summary in summaries
    ]
    lines = (line for summary in summaries for line in _format_verdict(summary))
    return [build_table("treebanks", "", "", headings, rows), *lines, ""]


def _format_verdict(summary: LanguageSummary) -> Iterator[str]:
    verdict = summary.verdict
    lines = [
        "",
        f"{summary.result.language.name}: {verdict.quality}",
        *(f"  {sentence}" for sentence in verdict.evidence),
        f"  Next: {verdict.next_step.advice}",
        f"    {verdict.next_step.command}",
    ]
    return map(escape_control_characters, lines)


def _plot_likelihood(history: Sequence[IterationMetrics]) -> str:
    """Return an SVG plot of `history`, with a separate y axis for the held-out log-likelihood."""
    curves = {"training": [step.training for step in history]}
    if held_out := [step.held_out for step in history if step.held_out is not None]:
        curves["held out"] = held_out
    with use_plot_style():
        figure = Figure(figsize=(3.2 * len(curves), 2.2))
        for index, (name, values) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(1, len(curves), index, title=name, xlabel="EM iteration")
            axes.plot(values, ".-", color="#1f6f54")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.ticklabel_format(useOffset=False)
        figure.axes[0].set_ylabel("nats per word")
        return render_svg(figure)
