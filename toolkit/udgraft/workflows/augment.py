"""Planning `udgraft augment`: synthetic treebanks from raw text, and a student trained on them."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from udgraft.augment.assessment import Assessment
from udgraft.data.directory import is_sample_directory
from udgraft.data.isolation import ZeroShotPolicy
from udgraft.data.sources import create_synthetic_sources, find_neighbours, select_catalogue_sources
from udgraft.errors import InputError
from udgraft.importing.storage import warn_about_unimported_files
from udgraft.io.logging import log_warning, logger
from udgraft.parser.metadata import ModelMetadata, get_trained_languages, read_model_metadata
from udgraft.runs.defaults import AUTO_ENCODER, DEFAULT_DATA
from udgraft.runs.recipe import Recipe
from udgraft.runs.records import Json, RunDirectory
from udgraft.text.corpora import find_raw_text
from udgraft.text.orthography import ORTHOGRAPHY_FILE
from udgraft.treebank.catalogue import ResourceLevel
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.languages import Language, resolve_language
from udgraft.treebank.typology import has_uriel
from udgraft.workflows.fixed_graph import FixedPathGraph
from udgraft.workflows.graph import StagePlan
from udgraft.workflows.text_stages import TargetData, add_text_stage
from udgraft.workflows.training_stages import (
    add_student_stages,
    add_teacher_stages,
    check_model_isolation,
    warn_about_unused_pipeline,
)
from udgraft.workflows.treebank_stages import BIGRAM_FILE, add_treebank_stages, check_teacher

if TYPE_CHECKING:
    from udgraft.em.model import IterationMetrics

REPORT_FILE = "report.html"


class AugmentationPlan(StagePlan, frozen=True):
    command: str = "augment"
    recipe: Recipe
    languages: list[tuple[Language, ResourceLevel]]
    treebanks: list[Path]  # in the order of `languages`
    teacher: Path
    student: Path | None
    is_on_sample: bool
    data_directory: Path = DEFAULT_DATA


class LanguageResult(NamedTuple):
    language: Language
    resource_level: ResourceLevel
    text_counts: Json
    alignment_counts: Json | None
    em_history: list[IterationMetrics]
    treebank: Path
    tree_count: int
    teacher: ModelMetadata
    neighbours: list[Language]  # among the teacher's languages
    assessment: Assessment | None  # None for the trees of a format-1 run

    @property
    def parallel_count(self) -> int:
        """The number of usable sentences that have a translation."""
        counts = self.alignment_counts
        return counts["lines"] - sum(counts["dropped"].values()) if counts else 0


def get_default_run_directory(recipe: Recipe, codes: list[str]) -> Path:
    """Return `out/<recipe>`, with `codes` appended if the teacher depends on the languages."""
    is_auto = recipe.model.encoder == AUTO_ENCODER
    suffixes = sorted(codes) if is_auto or recipe.adapt.is_enabled or recipe.data.neighbours else []
    return Path("out", "-".join([recipe.name, *suffixes]))


def plan_augmentation(
    graph: FixedPathGraph,
    data: TargetData,
    recipe: Recipe,
    given_teacher: Path | None = None,
    *,
    train_student: bool = False,
) -> AugmentationPlan:
    """Validate every input, add the run's stages to `graph`, and return the plan."""
    catalogue, languages = data.catalogue, data.languages
    student_directory = ((graph.models_directory or graph.run_directory) / "student").resolve()
    if (
        train_student
        and given_teacher
        and given_teacher.resolve().is_relative_to(student_directory)
    ):
        raise InputError(
            "would be replaced by the new student; choose another --out", given_teacher
        )
    check_teacher(given_teacher, recipe)
    data = replace(data, given_teacher=given_teacher)
    warn_about_unimported_files(data.directory)
    for language in languages:
        find_raw_text(data.directory, language)
    policy = ZeroShotPolicy.from_recipes([recipe], catalogue, languages)
    recipe = policy.apply_to_recipe(recipe)

    teacher_sources = None
    if given_teacher:
        teacher, teachers = given_teacher, [given_teacher] * len(languages)
        teacher_languages, seen_languages = check_model_isolation(teacher, policy)
        if recipe.adapt.is_enabled:
            logger.info("The given teacher keeps its encoder, so nothing is adapted.")
    else:
        teacher_sources = select_catalogue_sources(catalogue, recipe.data, languages, recipe.morph)
        teacher = add_teacher_stages(graph, data, recipe, teacher_sources)
        teachers = [add_teacher_stages(graph, data, recipe, teacher_sources, x) for x in languages]
        teacher_languages = seen_languages = {source.language for source in teacher_sources.train}
    treebanks = [
        add_treebank_stages(graph, data, recipe, language, language_teacher, teacher_languages)
        for language, language_teacher in zip(languages, teachers, strict=True)
    ]
    student = None
    if train_student:
        warn_about_unused_pipeline(data, recipe)
        student_recipe = recipe.derive_student_recipe()
        sources = select_catalogue_sources(catalogue, student_recipe.data, languages, recipe.morph)
        sources.train.extend(create_synthetic_sources(treebanks, student_recipe.data))
        orthographies = {
            language.code: add_text_stage(graph, data, recipe, language)[1] / ORTHOGRAPHY_FILE
            for language in languages
        }
        student = add_student_stages(
            graph,
            data,
            student_recipe,
            sources,
            teacher,
            teacher_sources,
            teacher_languages,
            orthographies=orthographies,
        )
    return AugmentationPlan(
        stages=graph.get_ordered_stages(),
        files=graph.get_external_files(),
        recipe=recipe,
        languages=[
            (language, policy.get_resource_level(language, catalogue, seen_languages))
            for language in languages
        ],
        treebanks=treebanks,
        teacher=teacher,
        student=student,
        is_on_sample=is_sample_directory(data.directory),
        data_directory=data.directory,
    )


def load_language_results(graph: FixedPathGraph, plan: AugmentationPlan) -> list[LanguageResult]:
    """Return what the finished stages recorded, and warn if a language has too few trees."""
    from udgraft.em.model import BigramModel

    records, settings = RunDirectory(graph.run_directory).read_record().stages, plan.recipe.augment
    results = []
    for (language, resource_level), treebank in zip(plan.languages, plan.treebanks, strict=True):
        code = language.code
        if (tree_count := sum(1 for _ in read_conllu(treebank))) < settings.sentences:
            message = f"the text is enough for {tree_count:,} trees, not {settings.sentences:,}"
            log_warning(f"{message} (augment.sentences)", treebank)
        bigram = graph.run_directory / "work" / code / BIGRAM_FILE
        stage = graph.stages[graph.get_producer(treebank) or ""]
        teacher = read_model_metadata(Path(stage.fields["teacher"]))
        assessment = (records[f"{code} trees"].results or {}).get("assessment")
        result = LanguageResult(
            language,
            resource_level,
            records[f"{code} text"].results or {},
            records[f"{code} alignment"].results if settings.uses_projection else None,
            BigramModel.load(bigram).history if settings.uses_em else [],
            treebank,
            tree_count,
            teacher,
            _find_source_neighbours(language, teacher, plan.recipe),
            assessment and Assessment.model_validate(assessment),
        )
        results.append(result)
    return results


def _find_source_neighbours(
    language: Language, teacher: ModelMetadata, recipe: Recipe
) -> list[Language]:
    count = recipe.derive_student_recipe().data.neighbours
    sources = [*map(resolve_language, get_trained_languages(teacher))]
    return find_neighbours(sources, [language], count)[0] if count and has_uriel() else []
