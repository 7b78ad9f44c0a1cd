"""The data directory: the bundled sample, encoder lookup, and installation of downloads."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from udgraft.errors import InputError
from udgraft.io.files import (
    compute_checksum,
    path_exists,
    remove_path,
    remove_temporary_files,
    write_atomically,
    write_json,
)
from udgraft.io.locking import hold_lease
from udgraft.io.logging import log_warning
from udgraft.io.manifest import (
    MANIFEST_FORMAT,
    MANIFEST_NAME,
    Manifest,
    ManifestEntry,
    read_manifest,
)

SAMPLE_DATA = Path(__file__).parents[1] / "sample"
DOWNLOADS_NAME = ".downloads"
UP_TO_DATE = "already fetched"

# The Hub redirects its oldest model IDs, which have no owner, to these organisations.
_OWNER_BY_LEGACY_PREFIX = {
    "albert-": "albert",
    "bert-": "google-bert",
    "camembert-": "almanach",
    "distilbert-": "distilbert",
    "distilroberta-": "distilbert",
    "roberta-": "facebookai",
    "xlm-": "facebookai",
}


def is_sample_directory(data_directory: Path) -> bool:
    return data_directory.resolve() == SAMPLE_DATA.resolve()


def find_encoder(model_id: str, data_directory: Path | None) -> str:
    """Return the path of the encoder `model_id` under `data_directory`, or else `model_id`.

    Stage keys and models must not store the path, because the data directory can be moved.
    """
    if not data_directory or Path(model_id).is_dir():
        return model_id
    directory = DataDirectory(data_directory)
    if component := directory.find_encoder_component(model_id):
        return str((data_directory / component).resolve())
    short_name, full_name = list_encoder_components(model_id)
    if short_name not in directory.entries and (data_directory / short_name).is_dir():
        message = f"is not used for model.encoder={model_id}, since its owner is unknown"
        hint = f"if it is that model, rename it to {full_name}"
        log_warning(f"{message}; {hint}", data_directory / short_name)
    return model_id


def list_encoder_components(model_id: str) -> tuple[str, str]:
    """Return the two candidate paths of `owner/name`: `encoders/name`, `encoders/owner--name`."""
    full_id = model_id if "/" in model_id else _normalise_model_id(model_id)
    return f"encoders/{model_id.rpartition('/')[2]}", f"encoders/{full_id.replace('/', '--')}"


def _normalise_model_id(model_id: str) -> str:
    """Return `model_id` in lower case, with the owner added to a legacy ID."""
    model_id = model_id.lower()
    for prefix, owner in _OWNER_BY_LEGACY_PREFIX.items():
        if "/" not in model_id and model_id.startswith(prefix):
            return f"{owner}/{model_id}"
    return model_id


class DataDirectory:
    """A data directory and its manifest `entries`, by component: `ud`, `raw/br` and so on."""

    def __init__(self, path: Path):
        self.path = path
        self.entries = read_manifest(path)

    def find_encoder_component(self, model_id: str) -> str | None:
        """Return the relative path of the encoder `model_id`, or None if it is not installed.

        A fetched encoder is identified by its manifest entry, and any other by its directory
        name, in which `--` stands for `/`.
        """
        for path in sorted((self.path / "encoders").glob("*")):
            component = f"encoders/{path.name}"
            entry = self.entries.get(component)
            stored_id = entry.settings.get("name", "") if entry else path.name.replace("--", "/", 1)
            is_match = _normalise_model_id(stored_id) == _normalise_model_id(model_id)
            if is_match and path.is_dir() and has_contents(path):
                return component
        return None

    def is_up_to_date(self, component: str, settings: dict[str, Any]) -> bool:
        """Return whether `component` was completely fetched with `settings` and still exists."""
        entry = self.entries.get(component)
        if entry is None or entry.settings != settings or entry.left_out:
            return False
        return all(map(has_contents, self.list_outputs(component)))

    def is_user_owned(self, path: Path) -> bool:
        """Return whether `path` has contents that `fetch` did not write."""
        name = path.relative_to(self.path).as_posix()
        checksums = [entry.sha256[name] for entry in self.entries.values() if name in entry.sha256]
        return has_contents(path) and not (checksums and compute_checksum(path) in checksums)

    def list_outputs(self, component: str) -> list[Path]:
        names = self.entries[component].sha256 if component in self.entries else {}
        return [self.path / name for name in names]

    def check_replaceable(self, component: str, names: Iterable[str]) -> None:
        """Raise `InputError` if a file of `component`, or one at `names`, is user-owned."""
        new_paths = (self.path / name for name in names)
        for path in dict.fromkeys([*self.list_outputs(component), *new_paths]):
            if self.is_user_owned(path):
                message = f"was modified or not written by fetch; move it to fetch {component}"
                raise InputError(message, path)

    def create_download_directory(self, component: str) -> Path:
        """Return the directory that keeps the downloads of `component` until it is complete."""
        path = self.path / DOWNLOADS_NAME / component
        path.mkdir(parents=True, exist_ok=True)
        return path

    @contextmanager
    def create_staging_directory(self, component: str) -> Iterator[Path]:
        """Yield an empty temporary directory for the extracted files of `component`."""
        path = self.create_download_directory(component) / "unpacked"
        remove_path(path)
        path.mkdir()
        try:
            yield path
        finally:
            remove_path(path)

    def install_component(
        self, component: str, entry: ManifestEntry, staged_paths: dict[str, Path]
    ) -> None:
        """Replace the files of `component` with `staged_paths`, keyed by relative destination."""
        entry.sha256 = {name: compute_checksum(path) for name, path in staged_paths.items()}
        self.check_replaceable(component, staged_paths)
        # With this order, a crash at any point leaves a component that is not up to date.
        for path in self.list_outputs(component):
            remove_path(path)
        self.entries[component] = entry
        manifest = Manifest(format=MANIFEST_FORMAT, parts=self.entries).model_dump(
            exclude_unset=True
        )
        write_json(self.path / MANIFEST_NAME, manifest)
        for name, path in staged_paths.items():
            remove_temporary_files((self.path / name).parent)
            with write_atomically(self.path / name) as temporary_path:
                shutil.move(path, temporary_path)
        if not entry.left_out:
            remove_path(self.create_download_directory(component))


def has_contents(path: Path) -> bool:
    """Return whether `path` is a file or a non-empty directory."""
    return any(path.iterdir()) if path.is_dir() else path_exists(path)


@contextmanager
def lock_data_directory(path: Path) -> Iterator[DataDirectory]:
    """Yield the data directory `path`, locked against a concurrent fetch.

    A new directory is named `<path>.partial` until it has a manifest, because other commands
    default to `data/` whenever it exists.
    """
    final_path = path.resolve()
    is_new = not path_exists(path)
    working_path = final_path.with_name(f"{final_path.name}.partial") if is_new else path
    is_from_fetch = any((working_path / name).exists() for name in (DOWNLOADS_NAME, MANIFEST_NAME))
    if is_new and has_contents(working_path) and not is_from_fetch:
        raise InputError(f"was not created by fetch; move it, or create {path} first", working_path)
    (working_path / DOWNLOADS_NAME).mkdir(parents=True, exist_ok=True)
    conflict_error = InputError("another fetch is writing to this directory", path)
    lock_path = working_path / DOWNLOADS_NAME / "lock"
    with ExitStack() as after_release, hold_lease(lock_path, conflict_error):
        after_release.callback(_finalise_directory, working_path, final_path if is_new else None)
        yield DataDirectory(working_path)


def _finalise_directory(path: Path, final_path: Path | None) -> None:
    """Delete empty download directories; rename `path` to `final_path` if it has a manifest."""
    downloads = path / DOWNLOADS_NAME
    for directory in (*sorted(downloads.rglob("*"), reverse=True), downloads):
        with suppress(OSError):
            directory.rmdir()
    if final_path and path_exists(path / MANIFEST_NAME):
        path.rename(final_path)
    elif final_path:
        with suppress(OSError):
            path.rmdir()
