"""What an experiment compares: its arms, each resolved to a complete recipe."""

from collections.abc import Sequence
from functools import reduce
from itertools import chain, product
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel

from udgraft.errors import InputError
from udgraft.io.logging import log_warning, logger
from udgraft.runs.loader import load_recipe, merge_dicts, validate_recipe
from udgraft.runs.recipe import (
    BASELINE,
    GRID,
    TEACHER,
    Arm,
    EvidenceSettings,
    ExperimentSettings,
    Method,
    Recipe,
    StudentDataSource,
)

# The other keys of [experiment] say how arms are compared, so they must be the same for all.
PER_ARM_KEYS = {"updates", "zero_shot"}


class ResolvedArm(BaseModel, frozen=True):
    recipe: Recipe
    student: list[StudentDataSource] | Literal["none"]
    teacher: str | None
    predictions: dict[str, Path] = {}
    treebanks: dict[str, Path] = {}
    evidence: EvidenceSettings | None = None
    factors: dict[str, str] = {}

    def trains_on(self, source: StudentDataSource) -> bool:
        return self.student != "none" and source in self.student


class Design(BaseModel, frozen=True):
    recipe: Recipe
    arms: dict[str, ResolvedArm]
    compared: list[str]  # The other arms are only teachers of these.
    data: Path
    given_teacher: Path | None

    @property
    def settings(self) -> ExperimentSettings:
        return self.recipe.experiment

    def has_folds(self, arm: str) -> bool:
        """Return whether `arm` has a separate model for each fold."""
        teacher = self.arms[arm].teacher
        return self.arms[arm].trains_on("folds") or bool(teacher and self.has_folds(teacher))


def load_design(
    name_or_file: str, overrides: Sequence[str], data: Path, given_teacher: Path | None = None
) -> Design:
    recipe = load_recipe(name_or_file, overrides)
    settings = recipe.experiment
    if not (settings.languages or settings.zero_shot or settings.cross_validate):
        raise InputError("names no language; give --langs, or experiment.languages", name_or_file)
    grid = _create_grid_arms(recipe)
    defined = _create_built_in_arms(settings) | grid
    defined |= {
        name: _merge_arm(defined.get(name), arm, settings) for name, arm in recipe.arms.items()
    }
    named = (grid if name == GRID and grid else [name] for name in settings.arms)
    compared = [*dict.fromkeys(chain.from_iterable(named))]
    arms: dict[str, ResolvedArm] = {}

    def resolve_arm(name: str, visited_arms: tuple[str, ...] = ()) -> None:
        if name not in defined:
            raise InputError(
                f"no arm is called {name}; there are {', '.join(defined)}", name_or_file
            )
        if name in visited_arms:
            raise InputError(
                f"arms.{name}.teacher: the arm {name} would be its own teacher", name_or_file
            )
        arm, origin = defined[name], f"{name_or_file}, arm {name}"
        if arm.teacher:
            resolve_arm(arm.teacher, (*visited_arms, name))
            if defined[arm.teacher].predictions:
                raise InputError(
                    f"{arm.teacher} has predictions and no model, so it cannot be a teacher", origin
                )
        _check_arm_keys(arm, origin)
        base = load_recipe(arm.recipe, overrides) if arm.recipe else recipe
        arm_recipe = validate_recipe(
            merge_dicts(base.model_dump(exclude={"arms", "grid"}), arm.set), origin
        )
        arms[name] = ResolvedArm(
            recipe=arm_recipe,
            student="none" if arm.predictions else arm.student,
            teacher=arm.teacher,
            predictions={key: Path(path).resolve() for key, path in arm.predictions.items()},
            treebanks={key: Path(path).resolve() for key, path in arm.treebanks.items()},
            evidence=arm.evidence,
            factors=arm.factors,
        )
        _check_comparable(arms[name], settings, origin)

    for name in compared:
        resolve_arm(name)
    if settings.reference not in (None, *compared):
        message = f"experiment.reference: {settings.reference} is not in experiment.arms"
        raise InputError(message, name_or_file)
    if BASELINE in arms:
        resolve_arm(TEACHER)
    if unused := [name for name in recipe.arms if name not in arms]:
        logger.info("Defined, but not listed in experiment.arms: %s.", ", ".join(unused))
    teacher = given_teacher and given_teacher.resolve()
    return Design(
        recipe=recipe, arms=arms, compared=compared, data=data.resolve(), given_teacher=teacher
    )


def check_code_is_trusted(design: Design, is_trusted: bool) -> None:
    """Raise `InputError` if an arm names Python code, unless the user has allowed that."""
    for name, arm in design.arms.items():
        if arm.evidence and not is_trusted:
            message = f"arms.{name}.evidence would run this Python file"
            raise InputError(
                f"{message}; read it, then pass --trust-code", arm.evidence.python_file
            )


def _check_arm_keys(arm: Arm, origin: str) -> None:
    table = arm.set.get("experiment")
    for key in table if isinstance(table, dict) else ():
        if key not in PER_ARM_KEYS:
            raise InputError(f"cannot set experiment.{key}, which is the same for all arms", origin)
    if "seed" in arm.set:
        raise InputError("cannot set seed, which is the same for all arms", origin)


def _check_comparable(arm: ResolvedArm, settings: ExperimentSettings, origin: str) -> None:
    arm_recipe = arm.recipe
    updates, epochs = (
        arm_recipe.experiment.updates,
        arm_recipe.derive_student_recipe().training.epochs,
    )
    if arm.student != "none" and isinstance(updates, int) and updates < epochs:
        raise InputError(
            f"experiment.updates: {updates} updates are too few for {epochs} epochs", origin
        )
    if settings.input == "text" and arm_recipe.model.upos_input == "gold":
        raise InputError(
            "model.upos_input = 'gold' needs tags, but experiment.input = 'text'", origin
        )
    if settings.input == "text" and arm.predictions:
        log_warning(
            "experiment.input = 'text', so its predictions must be from raw text too", origin
        )
    if arm_recipe.data.tags_only or arm_recipe.derive_student_recipe().data.tags_only:
        raise InputError("data.tags_only = true, but an experiment compares parsers", origin)
    if (arm.treebanks or arm.evidence) and not arm.trains_on("synthetic"):
        raise InputError("treebanks and evidence require a student that has 'synthetic'", origin)
    if arm.treebanks and arm.evidence:
        raise InputError("evidence would have no effect on the given treebanks", origin)
    if arm.trains_on("folds") and not settings.cross_validate:
        raise InputError(
            "student has 'folds', but there are no folds; set experiment.cross_validate", origin
        )


def _merge_arm(built_in: Arm | None, overrides: Arm, settings: ExperimentSettings) -> Arm:
    """Return `overrides` merged into `built_in`, or into a default student if that is None."""
    default = Arm(student=["synthetic", "folds"] if settings.cross_validate else ["synthetic"])
    fields = merge_dicts(
        (built_in or default).model_dump(), overrides.model_dump(exclude_unset=True)
    )
    return Arm.model_validate(fields)


def _create_grid_arms(recipe: Recipe) -> dict[str, Arm]:
    """Return an arm for each combination of the factors' levels, named by those levels."""
    defined = {level for levels in recipe.grid.values() for level in levels}
    if unknown := {*chain.from_iterable(recipe.experiment.skip)} - defined:
        raise InputError(f"experiment.skip: the grid has no level {min(unknown)}")
    arms = {}
    for levels in product(*recipe.grid.values()) if recipe.grid else ():
        if any({*skipped} <= {*levels} for skipped in recipe.experiment.skip):
            continue
        factors = dict(zip(recipe.grid, levels, strict=True))
        settings = reduce(merge_dicts, (recipe.grid[f][level] for f, level in factors.items()))
        arms["+".join(levels)] = Arm(set=settings, student="none", factors=factors)
    return arms


def _create_built_in_arms(settings: ExperimentSettings) -> dict[str, Arm]:
    folds: list[StudentDataSource] = ["folds"] if settings.cross_validate else []
    return {TEACHER: Arm(student="none"), BASELINE: Arm(student=folds)} | {
        method: Arm(set={"augment": {"method": method}}, student=["synthetic", *folds])
        for method in get_args(Method)
    }
