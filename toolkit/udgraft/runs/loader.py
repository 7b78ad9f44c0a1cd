"""Loading a recipe from TOML, with its `base` recipes and `--set` overrides."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from udgraft.errors import InputError
from udgraft.io.files import read_text
from udgraft.runs.recipe import Recipe

BUNDLED_RECIPES = Path(__file__).parents[1] / "recipes"

Fields = dict[str, Any]


def load_recipe(name_or_file: str, overrides: Iterable[str] = ()) -> Recipe:
    """Return a bundled recipe or a TOML file, with `overrides` such as `training.epochs=3`."""
    path = _find_recipe_file(name_or_file, Path())
    fields = _read_fields(path, [])
    recipe = validate_recipe(fields, path)
    for override in overrides:
        _apply_override(override, fields)
    return validate_recipe(fields, "--set") if overrides else recipe


def merge_dicts(base: Fields, overrides: Fields) -> Fields:
    """Return `base` updated with `overrides`; nested dictionaries are merged recursively."""
    return base | {
        key: merge_dicts(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in overrides.items()
    }


def validate_recipe(fields: Fields, origin: Path | str) -> Recipe:
    """Return `fields` as a `Recipe`, or raise `InputError` with `origin` and the invalid key."""
    key_prefix: tuple[str, ...] = ()
    try:
        recipe = Recipe.model_validate(fields)
        key_prefix = ("student",)
        recipe.derive_student_recipe()
    except ValidationError as error:
        detail = error.errors()[0]
        key_depth = (
            3 + (detail["loc"][2:3] == ("evidence",)) if detail["loc"][:1] == ("arms",) else 2
        )
        key = ".".join(map(str, key_prefix + detail["loc"][:key_depth]))
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            message = "no such setting"
        elif isinstance(detail["input"], str | int | float):
            message += f", not {detail['input']!r:.80}"
        raise InputError(f"{key}: {message}" if key else message, origin) from error
    return recipe


def _find_recipe_file(name_or_file: str, directory: Path) -> Path:
    paths_by_name = {path.stem: path for path in sorted(BUNDLED_RECIPES.glob("*.toml"))}
    path = paths_by_name.get(name_or_file, directory / name_or_file)
    if not path.is_file():
        raise InputError(f"neither a file nor a bundled recipe ({', '.join(paths_by_name)})", path)
    return path


def _read_fields(path: Path, derived_paths: list[Path]) -> Fields:
    """Return the keys of `path` merged over those of its `base`; `derived_paths` detects cycles."""
    if path.resolve() in derived_paths:
        raise InputError("base: the recipe is based on itself", path)
    try:
        document = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid TOML: {error}", path) from error
    if not document:  # The defaults would train all of mBERT for 80 epochs.
        raise InputError('contains no setting; add one, such as base = "laptop"', path)
    fields = {"name": path.stem} | document
    arms = fields.get("arms")
    for arm in arms.values() if isinstance(arms, dict) else ():
        if isinstance(arm, dict):
            _resolve_arm_paths(arm, path.parent)
    if "base" not in fields:
        return fields
    base_path = _find_recipe_file(str(fields.pop("base")), path.parent)
    return merge_dicts(_read_fields(base_path, [*derived_paths, path.resolve()]), fields)


def _resolve_arm_paths(arm: Fields, directory: Path) -> None:
    """Resolve the paths of an arm's recipe, treebanks and code against `directory`."""
    if isinstance(arm.get("recipe"), str):
        path = _find_recipe_file(arm["recipe"], directory)
        arm["recipe"] = path.stem if path.parent == BUNDLED_RECIPES else str(path)
    for name in ("treebanks", "evidence"):
        table = arm[name] if isinstance(arm.get(name), dict) else {}
        for key, value in table.items():
            if isinstance(value, str) and (name == "treebanks" or key == "python_file"):
                table[key] = str(directory / value)


def _apply_override(override: str, fields: Fields) -> None:
    """Set one `KEY=VALUE` in `fields`. A value that is not valid TOML is taken as a string."""
    key, separator, value = override.partition("=")
    if not separator:
        raise InputError(f"{override!r} is not KEY=VALUE, as in training.epochs=3", "--set")
    *table_names, name = key.strip().split(".")
    for table_name in table_names:
        fields = fields.setdefault(table_name, {})
        if not isinstance(fields, dict):
            raise InputError(f"{key}: no such setting", "--set")
    try:
        fields[name] = tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        fields[name] = value
