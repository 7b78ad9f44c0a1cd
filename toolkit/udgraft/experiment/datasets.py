"""An experiment's languages and test sets, and the gold trees that each arm may train on."""

from functools import cache
from pathlib import Path

from udgraft.data.isolation import ZeroShotPolicy
from udgraft.data.sources import Sources, select_catalogue_sources
from udgraft.errors import InputError
from udgraft.experiment.design import Design
from udgraft.io.logging import log_warning
from udgraft.runs.recipe import Recipe
from udgraft.treebank.catalogue import Catalogue, Treebank
from udgraft.workflows.text_stages import TargetData


class ExperimentDatasets:
    """Resolves and validates every language and treebank that `design` names."""

    def __init__(self, design: Design):
        self._design, settings = design, design.settings
        self.catalogue = catalogue = Catalogue(design.data / "ud")
        folded = (
            self.find_treebank(n, "experiment.cross_validate") for n in settings.cross_validate
        )
        self.folded = [*dict.fromkeys(folded)]
        labels = settings.languages or ([] if self.folded else settings.zero_shot)
        self._folded_languages = [treebank.language for treebank in self.folded]
        self.languages = [
            *dict.fromkeys([*map(catalogue.resolve_language, labels), *self._folded_languages])
        ]
        self.alone = [*dict.fromkeys(map(catalogue.resolve_language, settings.alone))]
        codes = {language.code for language in self.languages}
        if unknown := [language.name for language in self.alone if language.code not in codes]:
            raise InputError(f"experiment.alone: {unknown[0]} is not among experiment.languages")

        tested = [treebank for treebank in catalogue.treebanks if treebank.test]
        candidates = [treebank for treebank in tested if treebank.language.code in codes]
        requested = [
            self.find_treebank(name, "experiment.test_sets") for name in settings.test_sets
        ]
        if invalid := [treebank.name for treebank in requested if treebank not in candidates]:
            message = f"experiment.test_sets: {invalid[0]} is no test set of the languages"
            raise InputError(f"{message} {', '.join(sorted(codes))}")
        self.target_tests = self.folded or [
            t for t in candidates if t in requested or not requested
        ]
        scores_others = settings.other_words and not self.folded
        self.other_tests = [t for t in tested if scores_others and t.language.code not in codes]
        if not (self.target_tests or self.other_tests):
            message = "no test set: expected UD_*/*-ud-test.conllu here"
            if tested:
                names = ", ".join(language.name for language in self.languages)
                message = f"nothing to score: there is no test set for {names} here, and "
                message += "experiment.other_words = 0 excludes those of the other languages"
            raise InputError(message, catalogue.directory)
        for language in self.languages:
            if language not in [t.language for t in self.target_tests]:
                log_warning(f"{language.name} has no test set to score, so it gets no verdict")

        folded_files: dict[str, list[Path]] = {}
        for treebank in self.folded:
            folded_files.setdefault(treebank.language.code, []).extend(
                self.get_scored_files(treebank)
            )
        self.target_data = TargetData(design.data, catalogue, self.languages, folded_files)
        self._select_sources = cache(self._select_sources_from_json)
        self._create_policy = cache(self._create_policy_from_labels)
        for name, arm in design.arms.items():
            policy = self.get_declared_policy(arm.recipe)
            if design.has_folds(name):
                policy.check_folds(name, self._folded_languages)
            if arm.teacher:
                policy.check_teacher_arm(
                    name, arm.teacher, self.get_policy(design.arms[arm.teacher].recipe)
                )

    def get_declared_policy(self, recipe: Recipe) -> ZeroShotPolicy:
        """Return the languages that `recipe` or the experiment's own recipe declares zero-shot."""
        labels = [*recipe.derive_student_recipe().data.withhold]
        for each in (recipe, self._design.recipe):
            labels += each.data.withhold + each.experiment.zero_shot
        return self._create_policy(frozenset(labels))

    def get_policy(self, recipe: Recipe) -> ZeroShotPolicy:
        """Return the declared policy, with the cross-validated languages withheld too."""
        return self.get_declared_policy(recipe).add_languages(self._folded_languages)

    def select_sources(self, recipe: Recipe) -> Sources:
        return self._select_sources(recipe.model_dump_json(include={"data", "morph"}))

    def get_scored_files(self, treebank: Treebank) -> list[Path]:
        return [*(treebank.train + treebank.dev if self.folded else ()), *treebank.test]

    def find_treebank(self, name: str, setting: str) -> Treebank:
        if treebank := self.catalogue.find_treebank(name):
            return treebank
        raise InputError(f"{setting}: no treebank is called {name}", self.catalogue.directory)

    def _create_policy_from_labels(self, labels: frozenset[str]) -> ZeroShotPolicy:
        return ZeroShotPolicy.from_labels(sorted(labels), self.catalogue, self.languages)

    def _select_sources_from_json(self, settings: str) -> Sources:
        recipe = Recipe.model_validate_json(settings)
        return select_catalogue_sources(self.catalogue, recipe.data, self.languages, recipe.morph)
