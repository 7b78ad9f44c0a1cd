"""Adding the stages that lead to an arm's model: teacher, synthetic treebanks and student."""

from dataclasses import replace
from pathlib import Path

from udgraft.augment.custom_evidence import EvidenceReference
from udgraft.data.sources import TreebankFiles, create_synthetic_sources
from udgraft.errors import InputError
from udgraft.experiment.datasets import ExperimentDatasets
from udgraft.experiment.design import Design
from udgraft.experiment.given_trees import GivenTreesStage
from udgraft.experiment.plan import DONE_FILE, get_treebank_path
from udgraft.runs.recipe import Recipe
from udgraft.runs.records import Json
from udgraft.treebank.catalogue import read_licence
from udgraft.treebank.languages import Language
from udgraft.workflows.graph import StageGraph, select_settings
from udgraft.workflows.training_stages import (
    add_student_stages,
    add_teacher_stages,
    check_model_isolation,
)
from udgraft.workflows.treebank_stages import add_treebank_stages, check_teacher

# The baseline gets this many extra source words for each synthetic tree of the other arms.
BASELINE_WORDS_PER_TREE = 18
TEACHER_TABLES = ("data", "model", "adapt", "dropout", "training")


class ModelStagePlanner:
    """`tests_directory` is the output directory of the stage that writes the folds."""

    def __init__(
        self, design: Design, datasets: ExperimentDatasets, graph: StageGraph, tests_directory: Path
    ):
        self._design, self._datasets, self._graph = design, datasets, graph
        self._tests_directory = tests_directory
        # Curves use gold words and whole test sets, so they only match tables that do too.
        has_curves = design.settings.input == "words" and not datasets.folded
        curve_treebanks = [t for t in datasets.target_tests if has_curves and len(t.test) == 1]
        self._curve_fields: Json = {
            "curve_test_sets": {treebank.name: treebank.test[0] for treebank in curve_treebanks},
            "curve_points": design.settings.curve_points,
        }
        self._given_languages: set[str] = set()
        self.seen_languages: set[str] = set()  # those whose gold trees a given teacher has seen
        if design.given_teacher:
            policy = datasets.get_policy(design.recipe)
            self._given_languages, self.seen_languages = check_model_isolation(
                design.given_teacher, policy
            )

    def get_recipe(self, arm: str, seed: int) -> Recipe:
        """Return the arm's recipe. Its treebanks are generated once, for the largest amount."""
        recipe = self._design.arms[arm].recipe
        recipe = self._datasets.get_policy(recipe).apply_to_recipe(recipe)
        tree_count = max([recipe.augment.sentences, *self._design.settings.amounts])
        augment = recipe.augment.model_copy(update={"sentences": tree_count})
        return recipe.model_copy(update={"seed": seed, "augment": augment})

    def get_amounts(self, arm: str) -> list[int]:
        amounts = sorted({*self._design.settings.amounts})
        return amounts or [self._design.arms[arm].recipe.augment.sentences]

    def get_source_languages(self, recipe: Recipe) -> set[str]:
        if self._get_given_teacher(recipe):
            return self._given_languages
        return {treebank.language for treebank in self._datasets.select_sources(recipe).train}

    def get_fold_sources(self, fold: int, recipe: Recipe) -> list[TreebankFiles]:
        return [
            TreebankFiles(
                f"{treebank.name} without fold {fold}",
                (get_treebank_path(self._tests_directory, treebank.name, fold, "train"),),
                read_licence((treebank.train + treebank.dev + treebank.test)[0]),
                language=treebank.language.code,
                morph=recipe.morph,
            )
            for treebank in self._datasets.folded
        ]

    def add_model(
        self,
        arm_name: str,
        seed: int,
        fold: int | None,
        amount: int | None = None,
        alone: Language | None = None,
    ) -> Path:
        """Add the stages of an arm's scored model, and return the model's path."""
        arm, recipe = self._design.arms[arm_name], self.get_recipe(arm_name, seed)
        teacher, student = (
            self.add_teacher(arm_name, seed, fold, alone),
            recipe.derive_student_recipe(),
        )
        equals_teacher = (
            student.training == recipe.training
            and recipe.experiment.updates == "auto"
            and recipe.student.start == "encoder"
            and not (arm.teacher or self._design.given_teacher)
        )
        if arm.student == "none" or (not arm.student and equals_teacher):
            return teacher
        if not arm.student:
            student = self._add_baseline_words(student)

        sources, label = self._datasets.select_sources(student), f"student {arm_name}"
        extra = self.get_fold_sources(fold, student) if fold and arm.trains_on("folds") else []
        if arm.trains_on("synthetic"):
            amount = amount or self.get_amounts(arm_name)[-1]
            languages = [alone] if alone else self._datasets.languages
            treebanks = [self.add_treebank(arm_name, seed, fold, each) for each in languages]
            extra += create_synthetic_sources(treebanks, student.data, amount)
            label += f" {amount} {alone.code if alone else ''}"
        data = self._datasets.target_data
        return add_student_stages(
            self._graph,
            data,
            student,
            replace(sources, train=[*sources.train, *extra]),
            teacher,
            None if self._get_given_teacher(recipe) else self._datasets.select_sources(recipe),
            self.get_source_languages(recipe),
            label + (f" fold{fold}" if fold else ""),
            **self._get_step_fields(recipe, student),
            **self._curve_fields,
        )

    def add_language_teachers(self, arm_name: str, seed: int) -> dict[str, Path]:
        """Return each language's teacher if the arm scores first teachers, and else nothing."""
        arm = self._design.arms[arm_name]
        languages = self._datasets.languages if arm.student == "none" and not arm.teacher else []
        return {each.code: self.add_teacher(arm_name, seed, None, each) for each in languages}

    def add_treebank(self, arm: str, seed: int, fold: int | None, language: Language) -> Path:
        if self._design.arms[arm].treebanks:
            return self._add_given_treebank(arm, seed, language)
        recipe, teacher = self.get_recipe(arm, seed), self.add_teacher(arm, seed, fold, language)
        check_teacher(self._get_given_teacher(recipe), recipe)
        data, languages = self._datasets.target_data, self.get_source_languages(recipe)
        evidence = None
        if settings := self._design.arms[arm].evidence:
            if not (path := Path(settings.python_file).resolve()).is_file():
                raise InputError(f"arms.{arm}.evidence.python_file: no such file", path)
            evidence = EvidenceReference(path=path, **settings.model_dump(exclude={"python_file"}))
        return add_treebank_stages(
            self._graph, data, recipe, language, teacher, languages, evidence
        )

    def add_teacher(
        self, arm: str, seed: int, fold: int | None, language: Language | None = None
    ) -> Path:
        if teacher_arm := self._design.arms[arm].teacher:
            return self.add_model(
                teacher_arm, seed, fold if self._design.has_folds(teacher_arm) else None
            )
        return self._add_first_teacher(self.get_recipe(arm, seed), language)

    def _add_given_treebank(self, arm: str, seed: int, language: Language) -> Path:
        datasets, treebanks = self._datasets, self._design.arms[arm].treebanks
        paths = {datasets.catalogue.resolve_language(key): path for key, path in treebanks.items()}
        if language not in paths:
            raise InputError(f"arms.{arm}.treebanks has no file for {language.name}")
        if not paths[language].is_file():
            raise InputError(f"arms.{arm}.treebanks: no such file", paths[language])
        stage = GivenTreesStage(
            recipe=self.get_recipe(arm, seed),
            language=language.code,
            treebank=paths[language],
            held_out=datasets.target_data.get_held_out_files(language),
            gold=[path for t in datasets.catalogue.get_treebanks(language) for path in t.train],
        )
        return stage.get_outputs(self._graph.add(stage, f"trees {arm} {language.code}"))[0]

    def _add_first_teacher(self, recipe: Recipe, language: Language | None = None) -> Path:
        if given_teacher := self._get_given_teacher(recipe):
            return given_teacher
        data, sources = self._datasets.target_data, self._datasets.select_sources(recipe)
        return add_teacher_stages(
            self._graph, data, recipe, sources, language, **self._curve_fields
        )

    def _get_given_teacher(self, recipe: Recipe) -> Path | None:
        """Return `--teacher`, unless `recipe` describes another teacher than the experiment's."""
        base = self._design.recipe
        base = self._datasets.get_policy(base).apply_to_recipe(base)
        is_same = select_settings(recipe, *TEACHER_TABLES) == select_settings(base, *TEACHER_TABLES)
        return self._design.given_teacher if is_same else None

    def _get_step_fields(self, recipe: Recipe, student: Recipe) -> Json:
        """Return the `TrainStage` fields that implement `experiment.updates`."""
        updates = recipe.experiment.updates
        if updates != "auto":
            return {"step_count": None if updates == "epochs" else updates}
        if self._get_given_teacher(recipe):
            raise InputError("with --teacher, set experiment.updates to a number, not 'auto'")
        return {
            "reference_record": self._add_first_teacher(recipe).with_name(DONE_FILE),
            "step_ratio": student.training.epochs / recipe.training.epochs,
        }

    def _add_baseline_words(self, student: Recipe) -> Recipe:
        """Return `student` with source words in place of the other arms' synthetic trees.

        All arms then repeat their gold trees equally often.
        """
        sampled = [t for t in self._datasets.select_sources(student).train if t.max_words]
        if student.data.words_per_treebank == "all" or not sampled:
            return student
        tree_count = len(self._datasets.languages) * student.augment.sentences
        extra_word_count = tree_count * BASELINE_WORDS_PER_TREE // len(sampled)
        changes = {"words_per_treebank": student.data.words_per_treebank + extra_word_count}
        return student.model_copy(update={"data": student.data.model_copy(update=changes)})
