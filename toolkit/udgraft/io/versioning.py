"""The reader of versioned files: JSON documents, and JSON headers in safetensors metadata."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from udgraft.errors import InputError
from udgraft.io.files import read_json

if TYPE_CHECKING:
    from pydantic import BaseModel

# A later release may add a key or an enumeration value without incrementing the format version.
_NEWER_RELEASE_ERROR_TYPES = ("extra_forbidden", "literal_error")


def read_versioned_json[M: BaseModel](
    path: Path, schema: type[M], file_type: str, max_version: int
) -> M:
    """Return the JSON file `path` validated against `schema`.

    Raise `InputError`, naming `file_type`, if it is corrupt or its `format` exceeds `max_version`.
    """
    from pydantic import ValidationError

    fields = read_json(path)
    _check_version(fields, "format", path, file_type, max_version)
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        details = error.errors()
        if any(detail["type"] not in _NEWER_RELEASE_ERROR_TYPES for detail in details):
            raise make_corrupt_file_error(path, file_type) from error
        setting = f"{'.'.join(map(str, details[0]['loc']))} = {details[0]['input']!r}"
        raise InputError(f"{setting} needs a newer udgraft", path) from error


def read_safetensors_header(
    path: Path,
    metadata_key: str,
    file_type: str,
    max_version: int,
    *,
    version_key: str = "format",
    hint: str = "",
) -> dict[str, Any]:
    """Return the JSON object stored under `metadata_key` in the safetensors file `path`.

    Raise `InputError` if the file is missing, if it is corrupt (with `hint` appended), or if the
    value of `version_key` exceeds `max_version`.
    """
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise InputError("is not a regular file" if path.exists() else "no such file", path)
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()[metadata_key])
    except OSError as error:
        raise InputError(error.strerror or str(error), path) from error
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise make_corrupt_file_error(path, file_type, hint) from error
    _check_version(header, version_key, path, file_type, max_version, hint)
    return header


def make_corrupt_file_error(path: Path, file_type: str, hint: str = "") -> InputError:
    return InputError(f"corrupt, or not a udgraft {file_type}{hint}", path)


def _check_version(
    fields: Any, version_key: str, path: Path, file_type: str, max_version: int, hint: str = ""
) -> None:
    """Raise `InputError` unless `fields[version_key]` is an integer of at most `max_version`."""
    version = fields.get(version_key) if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise make_corrupt_file_error(path, file_type, hint)
    if version > max_version:
        raise InputError(f"{file_type} format {version} needs a newer udgraft", path)
