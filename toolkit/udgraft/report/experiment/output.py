"""Loading of an experiment's results from its run directory, and output of its report."""

import re
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from udgraft.errors import InputError
from udgraft.experiment.plan import (
    COUNTS_FILE,
    REPORT_DIRECTORY,
    STAGES_DIRECTORY,
    Plan,
    PlannedRun,
    get_treebank_path,
    list_unfinished_stages,
    read_plan,
    read_stage_record,
)
from udgraft.experiment.results import (
    CurvePoint,
    Results,
    RunResult,
    StageRecord,
    SubwordCoverage,
    SyntheticTreebank,
    TestSet,
)
from udgraft.io.files import write_atomically, write_text
from udgraft.report.experiment import sections, tables
from udgraft.report.experiment.figures import Plot
from udgraft.report.experiment.scores import ATTACHMENT_METRICS, ScoreIndex
from udgraft.report.experiment.verdicts import build_verdicts, describe_method
from udgraft.report.html import write_html
from udgraft.report.plots import render_svg, use_plot_style, write_pdf
from udgraft.report.tables import Table, format_csv, format_latex, print_blocks
from udgraft.runs.recipe import BASELINE, Recipe
from udgraft.runs.records import RunDirectory
from udgraft.training.metrics import format_curve_key, read_metrics

MAX_STEM_LENGTH = 60  # characters, of up to four bytes each
SUMMARY_WIDTH = 100
SAMPLE_NOTICE = (
    "These figures mean nothing: the run used the bundled sample, a few hundred model-labelled "
    "sentences, only to exercise each stage. Set DATA= to a data directory for real scores."
)


def write_experiment_report(run: Path) -> Results:
    """Write `run/report` and return the results. Raise `InputError` if the user has edited it."""
    plan, directory = read_plan(run), RunDirectory(run)
    if unfinished := list_unfinished_stages(run, plan):
        raise InputError(
            f"{len(unfinished)} of {len(plan.stages)} stages are not done, including "
            f"{unfinished[0].name}; see `udgraft status`",
            run,
        )
    results = load_results(run, plan)
    with (
        directory.acquire_lock("experiment", plan.design.recipe),
        directory.replace_outputs("report", [run / REPORT_DIRECTORY]),
        write_atomically(run / REPORT_DIRECTORY) as temporary_path,
    ):
        temporary_path.mkdir()
        write_report_files(temporary_path, results)
    return results


def load_results(run: Path, plan: Plan) -> Results:
    """Read the outputs of the stages of `plan`. This needs `run`, but not the data directory."""
    records = {stage.name: read_stage_record(run, stage.name) for stage in plan.stages}
    stages, arms = run / STAGES_DIRECTORY, plan.design.arms
    test_sets = []
    for name, record in records[plan.tests]["test_sets"].items():
        language, group = plan.test_sets[name]
        gold = None if group == "Other" else get_treebank_path(stages / plan.tests, name)
        size, fold_sizes = record["training_sentences"], tuple(record["fold_sizes"])
        test_sets.append(TestSet(name, language, group, size, gold, fold_sizes))
    synthetic = []
    for treebank in plan.grown:
        path = stages / treebank.stage / f"{treebank.language}.conllu"
        tree_count = records[treebank.stage]["trees"]
        synthetic.append(SyntheticTreebank(treebank.language, treebank.arm, tree_count, path))
    systems = [trial.system for trial in plan.trials]
    versions: dict[str, set[str]] = {}
    for record in records.values():
        for package, version in record["versions"].items():
            versions.setdefault(package, set()).add(version)
    reference = plan.design.settings.reference or BASELINE
    return Results(
        recipe=plan.design.recipe,
        is_on_sample=plan.is_on_sample,
        languages=dict(plan.languages),
        source_languages=plan.source_languages,
        reference=next((system for system in systems if system.arm == reference), systems[0]),
        test_sets=test_sets,
        runs=[_load_run_result(run, trial, test_sets) for trial in plan.trials],
        synthetic=synthetic,
        coverage=SubwordCoverage(records[plan.coverage]["names"], records[plan.coverage]["shares"]),
        stages=[StageRecord(name, r["seconds"], r["ranks"]) for name, r in records.items()],
        checksums=plan.checksums,
        versions={package: ", ".join(sorted(used)) for package, used in versions.items()},
        factors={name: arm.factors for name, arm in arms.items() if arm.factors},
        uses_gold_annotation=plan.design.recipe.experiment.input == "words"
        and any(_reads_gold_annotation(arms[s.arm].recipe) for s in systems if s.arm in arms),
    )


def _reads_gold_annotation(recipe: Recipe) -> bool:
    copies_input = recipe.pipeline.get_columns_from("input") or recipe.pipeline.tree == "input"
    return bool(copies_input) or recipe.model.upos_input == "gold"


def _load_run_result(run: Path, trial: PlannedRun, test_sets: list[TestSet]) -> RunResult:
    directories = [run / STAGES_DIRECTORY / name for name in trial.scores]
    arrays = []
    for directory in directories:
        with np.load(directory / COUNTS_FILE) as file:
            arrays.append(dict(file))
    curves, parses = {}, {}
    for test_set in (test_set for test_set in test_sets if test_set.gold):
        name, folds = test_set.name, range(1, 1 + len(test_set.fold_sizes)) or [None]
        model = trial.language_models.get(test_set.language.code, trial.model)
        metrics = read_metrics(run / STAGES_DIRECTORY / model) if model else []
        uas, las = format_curve_key(name, "UAS"), format_curve_key(name, "LAS")
        if points := [CurvePoint(int(m["step"]), m[uas], m[las]) for m in metrics if uas in m]:
            curves[name] = points
        parses[name] = [
            get_treebank_path(directories[index % len(directories)], name, fold)
            for index, fold in enumerate(folds)
        ]
    counts = {t.name: np.concatenate([by_name[t.name] for by_name in arrays]) for t in test_sets}
    updates = read_stage_record(run, trial.model)["steps"] if trial.model else 0
    return RunResult(trial.system, trial.seed, updates, counts, curves, parses)


def write_report_files(directory: Path, results: Results) -> None:
    """Write report.html, tables/*.csv, tables/*.tex and figures/*.pdf into `directory`."""
    scores = ScoreIndex(results)
    verdicts = build_verdicts(scores)
    with use_plot_style():
        body, provenance_tables = (
            sections.build_sections(scores),
            tables.build_provenance_tables(results),
        )
        provenance = sections.Section("provenance", "Provenance", "", provenance_tables)
        blocks = [block for section in [*body, provenance] for block in section.blocks]
        for table in (block for block in blocks if isinstance(block, Table)):
            for suffix, format_table in ((".csv", format_csv), (".tex", format_latex)):
                with write_text(directory / "tables" / (table.name + suffix)) as file:
                    file.write(format_table(table))
        galleries = (block for block in blocks if isinstance(block, sections.Gallery))
        pdf_names = _assign_file_names(plot for gallery in galleries for plot in gallery.plots)
        for plot, name in pdf_names.items():
            write_pdf(directory / "figures" / name, plot.figure)
            plot.figure.set_layout_engine("none")  # The SVG reuses the layout, in half the time.
        write_html(
            directory / "report.html",
            "experiment.html",
            results=results,
            sample_notice=SAMPLE_NOTICE,
            verdicts=verdicts,
            method_note=describe_method(scores),
            sections=body,
            samples=list(sections.select_samples(scores, verdicts)),
            provenance=provenance,
            pdf_names=pdf_names,
            render_svg=render_svg,
        )


def _assign_file_names(plots: Iterable[Plot]) -> dict[Plot, str]:
    """Return case-insensitively unique names that are safe in paths, URLs and LaTeX."""
    names: dict[Plot, str] = {}
    used: set[str] = set()
    for plot in plots:
        stem = name = re.sub(r"\W+", "-", plot.name.replace(",", ""))[:MAX_STEM_LENGTH].strip("-")
        while name.casefold() in used:
            name = f"{stem}-{len(used)}" if name == stem else f"{name}-"
        used.add(name.casefold())
        names[plot] = f"{name}.pdf"
    return names


def print_summary(results: Results) -> None:
    """Print the verdicts and the UAS and LAS tables, in lines of at most `SUMMARY_WIDTH`."""

    def wrap_text(text: str, indent: str = "") -> str:
        return textwrap.fill(text, SUMMARY_WIDTH, initial_indent=indent, subsequent_indent=indent)

    scores = ScoreIndex(results)
    blocks: list[Table | str] = [wrap_text(SAMPLE_NOTICE), ""] if results.is_on_sample else []
    for verdict in build_verdicts(scores):
        blocks.append(wrap_text(f"{verdict.language.name}: {verdict.headline}"))
        blocks += [wrap_text(detail, "  ") for detail in verdict.details]
    score_tables = [tables.build_score_table(scores, m, scores.systems) for m in ATTACHMENT_METRICS]
    if score_tables := [replace(table, note="") for table in score_tables if table.rows]:
        blocks += [part for table in score_tables for part in table.split_columns(SUMMARY_WIDTH)]
        blocks += ["", wrap_text(f"{tables.format_marks_note(scores)} {describe_method(scores)}")]
    print_blocks(blocks, sys.stdout)
