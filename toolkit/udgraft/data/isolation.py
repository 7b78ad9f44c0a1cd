"""Zero-shot isolation: no model trains or is selected on gold trees of a withheld language."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from udgraft.errors import InputError
from udgraft.io.logging import log_warning
from udgraft.runs.recipe import Recipe
from udgraft.treebank.catalogue import Catalogue, ResourceLevel
from udgraft.treebank.languages import Language, is_iso_code, resolve_language


@dataclass(frozen=True)
class ZeroShotPolicy:
    """The UD codes of the withheld languages, and the checks that enforce withholding."""

    codes: frozenset[str] = frozenset()

    @classmethod
    def from_labels(
        cls,
        labels: Iterable[str],
        catalogue: Catalogue | None = None,
        targets: Iterable[Language] = (),
    ) -> ZeroShotPolicy:
        """Return the policy that withholds the language of each label, in any spelling.

        A label that matches neither `targets` nor a treebank of `catalogue` raises `InputError`
        if it is no ISO 639 language, and otherwise logs a warning.
        """
        resolve_label = catalogue.resolve_language if catalogue else resolve_language
        target_codes = {language.treebank_code for language in targets}
        codes = set()
        for label in labels:
            language = resolve_label(label)
            codes.add(code := language.treebank_code)
            if code in target_codes or (catalogue and catalogue.get_treebanks(language)):
                continue
            entry = f"{label!r} in data.withhold or experiment.zero_shot"
            if not is_iso_code(code):
                raise InputError(f"{entry} is not a language code, language name or treebank")
            if catalogue and code not in catalogue.reported_labels:
                catalogue.reported_labels.add(code)
                log_warning(
                    f"{entry} is {language.name}, which has no treebank", catalogue.directory
                )
        return cls(frozenset(codes))

    @classmethod
    def from_recipes(
        cls,
        recipes: Iterable[Recipe],
        catalogue: Catalogue | None = None,
        targets: Iterable[Language] = (),
        *,
        include_zero_shot: bool = False,
    ) -> ZeroShotPolicy:
        """Return the union of the recipes' `data.withhold` and `student.data.withhold`.

        With `include_zero_shot`, the languages in `experiment.zero_shot` are withheld too.
        """
        labels = []
        for recipe in recipes:
            labels += recipe.data.withhold + recipe.derive_student_recipe().data.withhold
            labels += recipe.experiment.zero_shot if include_zero_shot else []
        return cls.from_labels(labels, catalogue, targets)

    def is_withheld(self, label: str) -> bool:
        """Return whether `label` is any spelling of a withheld language."""
        return _resolve_code(label) in self.codes

    def add_languages(self, languages: Iterable[Language]) -> ZeroShotPolicy:
        """Return a policy that also withholds `languages`."""
        return ZeroShotPolicy(self.codes | {language.treebank_code for language in languages})

    def apply_to_recipe(self, recipe: Recipe) -> Recipe:
        """Return a copy of `recipe` whose teacher and student both withhold exactly `codes`."""
        student_data = {k: value for k, value in recipe.student.data.items() if k != "withhold"}
        changes = {
            "data": recipe.data.model_copy(update={"withhold": sorted(self.codes)}),
            "student": recipe.student.model_copy(update={"data": student_data}),
        }
        return recipe.model_copy(update=changes)

    def get_resource_level(
        self, language: Language, catalogue: Catalogue, trained_codes: Iterable[str] = ()
    ) -> ResourceLevel:
        """Classify `language`, never as zero-shot if the model saw its gold trees."""
        if language.treebank_code in map(_resolve_code, trained_codes):
            level = catalogue.get_resource_level(language)
            return "few-shot" if level == "zero-shot" or self.is_withheld(language.code) else level
        if self.is_withheld(language.code):
            return "zero-shot"
        return catalogue.get_resource_level(language)

    def check_file(self, path: Path) -> None:
        """Raise `InputError` if the file's name or UD directory names a withheld language."""
        for name in (path, path.resolve()):
            directories = [name.parent.name] if name.parent.name.startswith("UD_") else []
            for label in (*_guess_language_labels(name.name), *directories):
                if self.is_withheld(label):
                    message = f"is a gold treebank of {_resolve_code(label)!r}, in data.withhold"
                    raise InputError(f"{message}; omit the file or change data.withhold", path)

    def check_model(
        self,
        model_directory: Path,
        trained_codes: Iterable[str],
        selected_codes: Iterable[str] = (),
        unidentified_names: Iterable[str] = (),
    ) -> None:
        """Raise `InputError` if a model was trained or selected on a withheld language.

        `unidentified_names` are the names of its gold training files of unknown language.
        """
        names = [*unidentified_names]
        guessed_labels = [label for name in names for label in _guess_language_labels(name)]
        for usage, labels in (
            ("was trained on gold trees", [*trained_codes, *guessed_labels]),
            ("was selected on a dev set", selected_codes),
        ):
            if codes := self.codes.intersection(map(_resolve_code, labels)):
                message = f"{usage} of {min(codes)!r}, which this run withholds"
                hint = "use another model, or change data.withhold and experiment.zero_shot"
                raise InputError(f"{message}; {hint}", model_directory)
        for name in names if self.codes else ():
            message = f"the language of its training file {name} is not known"
            log_warning(f"{message}; verify that it is not withheld", model_directory)

    def check_folds(self, arm_name: str, folded_languages: Iterable[Language]) -> None:
        """Raise `InputError` if an arm trains on cross-validation folds of a withheld language."""
        if codes := self.codes & {language.treebank_code for language in folded_languages}:
            message = f"{min(codes)} is declared zero-shot, so arm {arm_name} cannot train on folds"
            raise InputError(f"{message}; remove it from experiment.zero_shot and data.withhold")

    def check_teacher_arm(
        self, arm_name: str, teacher_name: str, teacher_policy: ZeroShotPolicy
    ) -> None:
        """Raise `InputError` unless the teacher arm withholds every language in `codes`."""
        if codes := self.codes - teacher_policy.codes:
            message = f"the arm {arm_name} withholds {min(codes)}"
            raise InputError(f"{message}, but its teacher {teacher_name} does not")


def _resolve_code(label: str) -> str:
    """Return the UD code for `label`, or "" if it is not a valid label."""
    try:
        return resolve_language(label).treebank_code
    except InputError:
        return ""


def _guess_language_labels(file_name: str) -> list[str]:
    """Return the parts of a name like `irish.conllu` or `ga-train.conllu` that may be labels."""
    stem = file_name.partition(".")[0]
    return [file_name, stem, re.split("[-_ ]", stem)[0]]
