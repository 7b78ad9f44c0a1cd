"""The sections of an experiment's HTML page, and the selection of its sample trees."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from udgraft.evaluation.segments import align_segments
from udgraft.experiment.results import Results, System, TestSet
from udgraft.report.experiment import figures, tables
from udgraft.report.experiment.published import PublishedScores, load_published_scores
from udgraft.report.experiment.scores import ATTACHMENT_METRICS, ScoreIndex
from udgraft.report.experiment.verdicts import Verdict, build_comparison_table
from udgraft.report.tables import Table
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.languages import Language
from udgraft.treebank.sentence import Sentence
from udgraft.treebank.typology import URIEL_INSTALL_COMMAND, has_uriel, load_typology

MAX_EXPANDED_PLOTS = 6
MIN_MAP_LANGUAGES = 4
NEAREST_LANGUAGE_COUNT = 3
SAMPLE_TREE_COUNT = 2  # for each test set and each synthetic treebank
SAMPLE_CANDIDATE_COUNT = 100
SAMPLE_LENGTHS = range(6, 13)


@dataclass(frozen=True)
class Gallery:
    plots: list[figures.Plot]
    summary: str = ""  # If set, the plots are collapsed under this title.


Block = Table | Gallery | str


class Section:
    """A titled list of `blocks`. Tables without rows and galleries without plots are dropped."""

    def __init__(self, anchor: str, title: str, introduction: str, blocks: Iterable[Block]):
        self.anchor, self.title, self.introduction = anchor, title, introduction
        self.blocks = [
            block
            for block in blocks
            if isinstance(block, str) or (block.rows if isinstance(block, Table) else block.plots)
        ]


def build_sections(scores: ScoreIndex) -> list[Section]:
    """Return the non-empty sections between the verdicts and the sample trees, in page order."""
    results, published = scores.results, load_published_scores(scores.results)
    sections = [
        _build_score_section(scores, published),
        Section("factors", "Factors", "", [tables.build_factor_table(scores)]),
        _build_curve_section(scores, published),
        _build_amount_section(scores, published),
        _build_fold_section(scores),
        _build_treebank_section(scores),
        Section(
            "coverage", "Subword coverage", tables.COVERAGE_NOTE, _iterate_coverage_blocks(results)
        ),
        Section("typology", "Typological map", "", _iterate_typology_blocks(results)),
        Section("published", "Published figures", "", _iterate_published_blocks(published)),
        Section("setup", "Set-up", "", tables.build_setup_tables(scores)),
    ]
    return [section for section in sections if section.blocks]


def _split_galleries(
    plots: Iterable[figures.Plot],
    expanded_count: int = MAX_EXPANDED_PLOTS,
    summary: str = "The other test sets",
) -> list[Gallery]:
    plots = list(plots)
    return [Gallery(plots[:expanded_count]), Gallery(plots[expanded_count:], summary)]


def _build_score_section(scores: ScoreIndex, published: PublishedScores) -> Section:
    is_raw_text = scores.results.recipe.experiment.input == "text"
    definitions = {
        "Few": "Few pools the test sets of the few-shot languages.",
        "Zero": "Zero pools the test sets of the zero-shot languages.",
        "Other": "Other pools the treebanks of all other languages.",
    }
    sentences = [
        "UAS is the percentage of words with the correct head; LAS also requires the relation.",
        "The input is raw text." if is_raw_text else "The input is the gold words.",
        *(definitions[group.name] for group in scores.aggregates),
        "Each word has the same weight, and the best score of a row is bold.",
    ]
    if scores.sweeps:
        sentences.append("Each arm appears once; its other conditions are under Amounts.")
    papers = published.get_tables("scores")
    uas, las, rest = (
        tables.build_score_table(scores, measure, scores.primary_systems, papers)
        for measure in tables.MAIN_MEASURES
    )
    pipeline = [tables.build_pipeline_table(scores, papers)] if is_raw_text else []
    blocks = [uas, las, *pipeline, rest, build_comparison_table(scores)]
    return Section("scores", "Scores", " ".join(sentences), blocks)


def _build_curve_section(scores: ScoreIndex, published: PublishedScores) -> Section:
    introduction = (
        "These are test curves; they selected no checkpoint and no setting. A dot marks a curve's "
        "maximum, and a decline after it is early saturation. Each system counts its own updates, "
        "so a student that continues from the teacher starts at 0 with the teacher's score. Seeds "
        "are averaged, and the y axis omits the initial steep rise."
    )
    papers = published.get_tables("curves")
    uas, las = (tables.build_curve_table(scores, metric, papers) for metric in ATTACHMENT_METRICS)
    galleries = _split_galleries(figures.plot_curves(scores))
    blocks: list[Block] = [*galleries, uas, replace(las, is_collapsed=True)]
    return Section("curves", "Learning curves", introduction, blocks)


def _build_amount_section(scores: ScoreIndex, published: PublishedScores) -> Section:
    introduction = "Scores by the number of synthetic trees."
    if any(system.alone for system in scores.systems):
        introduction += " Dashed: only this language was augmented. Solid: all were."
    if scores.seed_count > 1:
        introduction += " Whiskers are one standard deviation over seeds."
    blocks: list[Block] = [
        *_split_galleries(figures.plot_amounts(scores)),
        *tables.build_amount_tables(scores, published.get_tables("amounts")),
        Gallery(list(figures.plot_curves_by_amount(scores)), "Test curves by amount"),
    ]
    return Section("amounts", "Amounts", introduction, blocks)


def _build_fold_section(scores: ScoreIndex) -> Section:
    introduction = (
        "Each dot is a cross-validation fold. The box shows the quartiles and the median."
    )
    gallery = Gallery(list(figures.plot_folds(scores)))
    return Section("folds", "Folds", introduction, [gallery, tables.build_fold_table(scores)])


def _build_treebank_section(scores: ScoreIndex) -> Section:
    introduction = (
        "The effect on all languages. Each bar is a treebank: orange for Zero, blue for Few and "
        "grey for Other. The black line is the size of its training set, and treebanks left of "
        "the dashed line have none."
    )
    plots = list(figures.plot_differences(scores))
    blocks: list[Block] = [
        *_split_galleries(plots, 1, "The same for the other arms"),
        *(tables.build_other_treebank_table(scores, metric) for metric in ATTACHMENT_METRICS),
    ]
    return Section("treebanks", "Every treebank", introduction if plots else "", blocks)


def _iterate_coverage_blocks(results: Results) -> Iterator[Block]:
    if len(results.coverage.names) > 1:
        yield Gallery([figures.plot_coverage(results.coverage)])
        yield tables.build_coverage_table(results)


def _iterate_typology_blocks(results: Results) -> Iterator[Block]:
    languages = list(dict.fromkeys([*results.languages, *results.source_languages]))
    if len(languages) < MIN_MAP_LANGUAGES:
        return
    if not (has_uriel() and find_spec("sklearn")):
        yield (
            "The map needs the URIEL vectors, which are optional because of their CC BY-SA 4.0 "
            f"licence. Run {URIEL_INSTALL_COMMAND} in the udgraft directory, then udgraft report."
        )
        return
    typology = load_typology(languages)
    if len(typology.languages) < MIN_MAP_LANGUAGES:
        return
    yield (
        "Nearby languages are similar in syntax and descent, by the vectors of URIEL (Littell et "
        "al., 2017; CC BY-SA 4.0). The layout is by t-SNE, which preserves neighbourhoods but not "
        "long distances."
    )
    yield Gallery([figures.plot_typology(results, typology)])
    nearest = [
        f"{language.name}: {', '.join(other.name for other in others[:NEAREST_LANGUAGE_COUNT])}."
        for language in results.languages
        if (others := typology.find_nearest_languages(language, results.source_languages))
    ]
    if nearest:
        yield f"The nearest source languages, before t-SNE. {' '.join(nearest)}"
    if missing := [language.name for language in languages if language not in typology.languages]:
        yield f"Not in URIEL: {', '.join(missing)}."


def _iterate_published_blocks(published: PublishedScores) -> Iterator[Block]:
    if published.tables:
        yield (
            "The scores of the recipe's paper, as printed. The tables above include one only for "
            "the same test set and input; the training data may still differ."
        )
    for name, difference in published.mismatches.items():
        yield f"No published score for {name}: {difference}."
    yield from (table.build_table(set(published.mismatches)) for table in published.tables)


class ParsedSample(NamedTuple):
    test_set: str
    gold: Sentence
    parses: dict[str, Sentence]  # by system label


@dataclass
class LanguageSamples:
    language: Language
    parsed: list[ParsedSample] = field(default_factory=list)
    synthetic: list[tuple[str, Sentence]] = field(default_factory=list)  # (arm, tree)


def select_samples(scores: ScoreIndex, verdicts: Sequence[Verdict]) -> Iterator[LanguageSamples]:
    """Yield the sample trees of each language, selected by sentence length and not by score."""
    for verdict in verdicts:
        samples, code = LanguageSamples(verdict.language), verdict.language.code
        systems = [system for system in (scores.reference, verdict.best_system) if system]
        for test_set in scores.target_test_sets:
            if test_set.language.code == code:
                samples.parsed += _select_parses(scores, test_set, systems)
        paths = {t.arm: t.path for t in scores.results.synthetic if t.language_code == code}
        for arm, path in paths.items():
            trees = dict(enumerate(islice(read_conllu(path), SAMPLE_CANDIDATE_COUNT)))
            samples.synthetic += [(arm, trees[index]) for index in _select_by_length(trees)]
        if samples.parsed or samples.synthetic:
            yield samples


def _select_parses(
    scores: ScoreIndex, test_set: TestSet, systems: Sequence[System]
) -> Iterator[ParsedSample]:
    by_label = {
        scores.get_label(system): _read_sentence_pairs(test_set.gold, files)
        for system in systems
        if test_set.gold and (files := scores.runs[system][0].parses.get(test_set.name))
    }
    gold = {
        index: gold_sentence
        for index, (gold_sentence, _) in next(iter(by_label.values()), {}).items()
        if all(index in pairs for pairs in by_label.values())
    }
    for index in _select_by_length(gold):
        parses = {label: pairs[index][1] for label, pairs in by_label.items()}
        yield ParsedSample(test_set.name, gold[index], parses)


def _read_sentence_pairs(
    gold: Path, parses: Iterable[Path]
) -> dict[int, tuple[Sentence, Sentence]]:
    """Return the first (gold, parsed) pairs that have equal boundaries, by gold sentence index."""
    parsed = chain.from_iterable(map(read_conllu, parses))
    segments = align_segments(read_conllu(gold), parsed, trees=False)
    pairs, index = {}, 0
    for gold_segment, system_segment in islice(segments, SAMPLE_CANDIDATE_COUNT):
        if len(gold_segment.sentences) == len(system_segment.sentences) == 1:
            pairs[index] = gold_segment.sentences[0], system_segment.sentences[0]
        index += len(gold_segment.sentences)
    return pairs


def _select_by_length(sentences: dict[int, Sentence]) -> list[int]:
    """Return the first keys of `sentences` whose word counts are nearest to `SAMPLE_LENGTHS`."""
    distances = {
        i: min(abs(len(s.words) - n) for n in SAMPLE_LENGTHS) for i, s in sentences.items()
    }
    return sorted(distances, key=distances.__getitem__)[:SAMPLE_TREE_COUNT]
