"""The bundled rule files: morphology (`.rules`) and tag mappings (`.tsv`)."""

from pathlib import Path

from udgraft.errors import InputError


def find_bundled_or_user_file(name_or_file: str, suffix: str) -> Path:
    """Return the bundled file called `name_or_file`, or else the file at that path."""
    bundled = {path.stem: path for path in sorted(Path(__file__).parent.glob(f"*{suffix}"))}
    path = bundled.get(name_or_file.lower(), Path(name_or_file))
    if not path.exists() or path.is_dir():
        message = f"no such file; the bundled {suffix} files are: {', '.join(bundled)}"
        raise InputError(message, name_or_file)
    return path
