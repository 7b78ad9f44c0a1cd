"""From an experiment's design to the graph of its stages."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from udgraft.data.directory import is_sample_directory
from udgraft.data.pipeline_data import PipelineTrainingData
from udgraft.errors import InputError
from udgraft.experiment.datasets import ExperimentDatasets
from udgraft.experiment.design import Design
from udgraft.experiment.given_trees import GIVEN_METHOD
from udgraft.experiment.graph import HashedPathGraph
from udgraft.experiment.models import ModelStagePlanner
from udgraft.experiment.plan import Plan, PlannedRun, PlannedTreebank, get_treebank_path
from udgraft.experiment.results import Group, System
from udgraft.experiment.stages import (
    CoverageStage,
    PipelineStage,
    PredictionsStage,
    ScoredFile,
    ScoresStage,
    TestSetsStage,
)
from udgraft.parser.metadata import describe_training_overlap
from udgraft.runs.recipe import BASELINE, TEACHER, PipelineSettings
from udgraft.treebank.catalogue import ResourceLevel, Treebank
from udgraft.treebank.languages import Language
from udgraft.workflows.training_stages import warn_about_unused_pipeline


def plan_experiment(graph: HashedPathGraph, design: Design) -> Plan:
    """Validate every name and file of `design`, add its stages to `graph`, and return the plan."""
    return _ExperimentPlanner(graph, design).create_plan()


class _ExperimentPlanner:
    def __init__(self, graph: HashedPathGraph, design: Design):
        self._graph, self._design, self._settings = graph, design, design.settings
        self._seeds = [*dict.fromkeys(design.settings.seeds)] or [design.recipe.seed]
        self._folds = [*range(1, 1 + design.settings.folds)]
        self._datasets = ExperimentDatasets(design)
        graph.language_codes = [language.code for language in self._datasets.languages]
        self._tests = self._add_test_sets()
        self._models = ModelStagePlanner(design, self._datasets, graph, self._tests)
        self._arms = self._select_arms()

    def create_plan(self) -> Plan:
        design, datasets, graph = self._design, self._datasets, self._graph
        runs, treebanks = [*self._add_runs()], self._add_treebanks()
        coverage = self._add_coverage(treebanks)
        warn_about_unused_pipeline(datasets.target_data, design.recipe)
        recipes = [self._models.get_recipe(arm, self._seeds[0]) for arm in design.arms]
        codes = {code for recipe in recipes for code in self._models.get_source_languages(recipe)}
        files = graph.get_external_files()
        return Plan(
            stages=graph.get_ordered_stages(),
            files=files,
            design=design,
            trials=runs,
            grown=[
                PlannedTreebank(language=code, arm=arm, stage=path.parent.name)
                for (code, arm), path in treebanks.items()
            ],
            tests=self._tests.name,
            coverage=coverage.name,
            languages=[(each, self._get_resource_level(each)) for each in datasets.languages],
            source_languages=[*map(datasets.catalogue.resolve_language, sorted(codes - {""}))],
            test_sets={
                treebank.name: (treebank.language, self._get_group(treebank))
                for treebank in datasets.target_tests + datasets.other_tests
            },
            checksums={self._shorten_path(path): files[path].checksum for path in sorted(files)},
            is_on_sample=is_sample_directory(design.data),
        )

    def _add_test_sets(self) -> Path:
        """Raise `InputError` for an invalid target test set; the stage skips any other one."""
        from udgraft.training.validation import validate_test_files

        datasets, settings = self._datasets, self._settings
        targets, others = (
            {treebank.name: datasets.get_scored_files(treebank) for treebank in treebanks}
            for treebanks in (datasets.target_tests, datasets.other_tests)
        )
        for paths in targets.values():
            validate_test_files(paths)
        if teacher := self._design.given_teacher:
            paths = [path for files in (targets | others).values() for path in files]
            if overlap := describe_training_overlap(teacher, paths):
                raise InputError(f"cannot be scored in this experiment: {overlap}", teacher)
        stage = TestSetsStage(
            recipe=self._design.recipe,
            target_files=targets,
            other_files=others,
            treebanks=datasets.target_tests + datasets.other_tests,
            max_other_words=settings.other_words if others else None,
            fold_count=settings.folds if datasets.folded else None,
        )
        return self._graph.add(stage, "tests")

    def _select_arms(self) -> list[str]:
        """Return the compared arms, preceded by the teacher if the baseline is another model."""
        arms, seed = [*self._design.compared], self._seeds[0]
        if BASELINE in arms and TEACHER not in arms:
            teacher = self._models.add_model(TEACHER, seed, None)
            if teacher != self._models.add_model(BASELINE, seed, self._get_first_fold(BASELINE)):
                arms.insert(0, TEACHER)
        return arms

    def _add_runs(self) -> Iterator[PlannedRun]:
        for arm, seed in product(self._arms, self._seeds):
            if self._design.arms[arm].predictions:
                scores = [self._add_predictions(arm).name]
                yield PlannedRun(system=System(arm), seed=seed, model=None, scores=scores)
                continue
            for system, alone in self._list_systems(arm):
                folds = self._folds if self._design.has_folds(arm) else [None]
                models = {
                    k: self._models.add_model(arm, seed, k, system.amount, alone) for k in folds
                }
                scores = [self._add_scores(arm, seed, *item).name for item in models.items()]
                first_model = self._graph.get_producer(models[folds[0]])
                teachers = self._models.add_language_teachers(arm, seed)
                names = {code: self._graph.get_producer(path) for code, path in teachers.items()}
                yield PlannedRun(
                    system=system,
                    seed=seed,
                    model=first_model,
                    scores=scores,
                    language_models={c: n for c, n in names.items() if n and n != first_model},
                )

    def _list_systems(self, arm_name: str) -> list[tuple[System, Language | None]]:
        arm = self._design.arms[arm_name]
        if not arm.trains_on("synthetic"):
            return [(System(arm_name), None)]
        scopes = [*([None] if self._settings.together else []), *self._datasets.alone]
        method = GIVEN_METHOD if arm.treebanks else arm.recipe.augment.method
        method += f"+{arm.evidence.class_name}" if arm.evidence else ""
        return [
            (System(arm_name, method, amount, alone.code if alone else None), alone)
            for alone, amount in product(scopes, self._models.get_amounts(arm_name))
        ]

    def _add_scores(self, arm: str, seed: int, model_fold: int | None, model: Path) -> Path:
        """A model that trained on no fold is scored on every fold, so that all arms are paired."""
        datasets, test_sets = self._datasets, []
        folds = [model_fold] if model_fold or not datasets.folded else self._folds
        teachers = self._models.add_language_teachers(arm, seed)
        for treebank in datasets.target_tests + datasets.other_tests:
            name, is_target = treebank.name, treebank in datasets.target_tests
            pipeline = (
                self._add_pipeline(arm, seed, model_fold, treebank.language) if is_target else None
            )
            teacher = teachers.get(treebank.language.code, model)
            for fold in folds:
                gold = get_treebank_path(self._tests, name, fold)
                test_sets.append(
                    ScoredFile(
                        treebank=name,
                        fold=fold,
                        gold=gold,
                        is_target=is_target,
                        language=treebank.language.code,
                        pipeline=pipeline,
                        model=None if teacher == model else teacher,
                    )
                )
        stage = ScoresStage(
            recipe=self._design.arms[arm].recipe,
            model=model,
            test_sets=test_sets,
            from_text=self._settings.input == "text",
        )
        producer = self._graph.get_producer(model)
        return self._graph.add(
            stage, f"scores {producer.rpartition('-')[0] if producer else 'teacher'}"
        )

    def _add_predictions(self, arm: str) -> Path:
        datasets, setting = self._datasets, f"arms.{arm}.predictions"
        predictions = self._design.arms[arm].predictions
        paths = {datasets.find_treebank(n, setting).name: path for n, path in predictions.items()}
        if datasets.folded or datasets.other_tests:
            raise InputError(f"{setting} needs experiment.other_words = 0 and no cross-validation")
        if paths.keys() != (expected := {treebank.name for treebank in datasets.target_tests}):
            raise InputError(f"{setting} needs one file for each of {', '.join(sorted(expected))}")
        pairs = {name: (get_treebank_path(self._tests, name), path) for name, path in paths.items()}
        stage = PredictionsStage(recipe=self._design.recipe, gold_and_predicted=pairs)
        return self._graph.add(stage, f"scores {arm}")

    def _add_pipeline(
        self, arm: str, seed: int, fold: int | None, language: Language
    ) -> Path | None:
        recipe = self._models.get_recipe(arm, seed)
        if self._settings.input == "words" and recipe.pipeline == PipelineSettings():
            return None
        fold_sources = self._models.get_fold_sources(fold, recipe) if fold else []
        treebanks = [*self._datasets.select_sources(recipe).train, *fold_sources]
        held_out = self._datasets.target_data.get_held_out_files(language)
        data = PipelineTrainingData.from_treebanks(
            recipe, treebanks, language, self._design.data, held_out
        )
        label = f"pipeline {arm} {language.code} {f'fold{fold}' if fold else ''}"
        return self._graph.add(PipelineStage(recipe=recipe, data=data), label) / "pipeline"

    def _add_treebanks(self) -> dict[tuple[str, str], Path]:
        """Return the first seed's synthetic treebanks, by language code and arm."""
        languages = self._datasets.languages if self._settings.together else self._datasets.alone
        return {
            (language.code, arm): self._models.add_treebank(
                arm, self._seeds[0], self._get_first_fold(arm), language
            )
            for language, arm in product(languages, self._arms)
            if self._design.arms[arm].trains_on("synthetic")
        }

    def _add_coverage(self, treebanks: dict[tuple[str, str], Path]) -> Path:
        arms = [arm for arm in self._arms if not self._design.arms[arm].predictions]
        if not arms:
            raise InputError(
                "no arm in experiment.arms has a model; use `udgraft compare` for files"
            )
        arm, seed, datasets = arms[-1], self._seeds[0], self._datasets
        names = {language.code: language.name for language in datasets.languages}
        targets = {f"{names[code]} synthetic": [path] for (code, _), path in treebanks.items()}
        for treebank in datasets.target_tests:
            targets[f"{treebank.name} test"] = [get_treebank_path(self._tests, treebank.name)]
        recipe = self._models.get_recipe(arm, seed)
        stage = CoverageStage(
            recipe=recipe,
            model=self._models.add_teacher(arm, seed, self._get_first_fold(arm)),
            target_files=targets,
            source_files={
                f"{t.name} train": [*t.paths] for t in datasets.select_sources(recipe).train
            },
        )
        return self._graph.add(stage, "coverage")

    def _get_first_fold(self, arm: str) -> int | None:
        return 1 if self._design.has_folds(arm) else None

    def _get_resource_level(self, language: Language) -> ResourceLevel:
        datasets = self._datasets
        if language.code in datasets.target_data.folded_files:
            return "few-shot"
        policy = datasets.get_declared_policy(self._design.recipe)
        return policy.get_resource_level(language, datasets.catalogue, self._models.seen_languages)

    def _get_group(self, treebank: Treebank) -> Group:
        if treebank not in self._datasets.target_tests:
            return "Other"
        return "Zero" if self._get_resource_level(treebank.language) == "zero-shot" else "Few"

    def _shorten_path(self, path: Path) -> str:
        data = self._design.data
        return str(path.relative_to(data) if path.is_relative_to(data) else path.name)
