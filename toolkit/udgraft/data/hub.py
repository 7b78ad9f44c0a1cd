"""Downloads from the Hugging Face Hub: encoders into `encoders/`, and parsers into its cache."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, RepoFile, hf_hub_url
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    XetDownloadError,
)
from huggingface_hub.utils import validate_repo_id

from udgraft.data.directory import UP_TO_DATE, DataDirectory, has_contents, list_encoder_components
from udgraft.data.request import FetchRequest
from udgraft.errors import InputError
from udgraft.io.files import compute_checksum
from udgraft.io.http import (
    MEGABYTE,
    TIMEOUT_SECONDS,
    HttpStatusError,
    InvalidDownloadError,
    check_url,
    run_with_retries,
    translate_transport_errors,
)
from udgraft.io.logging import logger
from udgraft.io.manifest import ManifestEntry, describe_download

SAFETENSORS_PATTERNS = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")
PICKLE_PATTERNS = ("pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json")
VOCABULARY_PATTERNS = ("tokenizer.json", "vocab.*", "merges.txt", "bpe.codes", "*.model", "*.spm")
CONFIG_PATTERNS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)

HUB_PREFIX = "hf://"
# A parser consists of data only, so code and pickles in its repository are not downloaded.
_EXECUTABLE_PATTERNS = ["*.py", "*.pyc", "*.so", "*.bin", "*.pt", "*.pth", "*.pkl", "*.pickle"]
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)


def is_hub_name(name: str) -> bool:
    """Return whether `name` is `owner/model[@revision]`, and `owner` is no local directory."""
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name.partition("/")[0]).is_dir()


def resolve_model(model: str | os.PathLike[str]) -> Path:
    """Return the directory of a parser: `model` itself, or a Hub model's copy in the Hub's cache.

    Only a string can be a Hub name. With the prefix `hf://` it is never a local path.
    """
    if not (isinstance(model, str) and (model.startswith(HUB_PREFIX) or is_hub_name(model))):
        if not Path(model).is_dir():
            reason = "is a file, not a" if Path(model).exists() else "no such"
            raise InputError(f"{reason} model directory", os.fspath(model))
        return Path(model)
    name, _, revision = model.removeprefix(HUB_PREFIX).partition("@")
    hub = HfApi()
    try:
        # The metadata is first, so that no other kind of model is downloaded in vain.
        hub.hf_hub_download(name, "udgraft.json", revision=revision or None)
        return Path(
            hub.snapshot_download(
                name, revision=revision or None, ignore_patterns=_EXECUTABLE_PATTERNS
            )
        )
    except (OSError, ValueError, XetDownloadError, httpx2.HTTPError) as error:
        if isinstance(error, RemoteEntryNotFoundError):
            reason = "the Hub model of this name has no udgraft.json"
        elif isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            reason = "the Hub has no such model; for a private one, run `hf auth login`"
        elif isinstance(error, LocalEntryNotFoundError):
            reason = "no Hub model of this name is cached, and the Hub is offline or unreachable"
        else:
            reason = f"the download from the Hub failed: {' '.join(str(error).split())}"
        prefix = "" if model.startswith(HUB_PREFIX) else "no such model directory, and "
        raise InputError(prefix + reason, model) from error


def check_model_id(model_id: str) -> None:
    try:
        validate_repo_id(model_id)
    except HFValidationError as error:
        raise InputError(f"{model_id!r} is not a valid Hub model ID", "--encoder") from error


def choose_encoder_component(model_id: str, directory: DataDirectory) -> str:
    """Return the relative path at which `model_id` is installed, or else should be installed."""
    short_name, full_name = list_encoder_components(model_id)
    is_taken = has_contents(directory.path / short_name)
    return directory.find_encoder_component(model_id) or (full_name if is_taken else short_name)


def fetch_encoder(
    request: FetchRequest,
    directory: DataDirectory,
    model_id: str,
    component: str,
    convert_weights: Callable[[Path], None],
) -> str:
    """Install `model_id` at `component` unless it is present; return a status summary.

    If the model has only pickled weights, `convert_weights` is called with their directory.
    """
    if directory.find_encoder_component(model_id):
        return UP_TO_DATE if component in directory.entries else "kept user-provided files"
    if has_contents(directory.path / component):
        message = f"contains another model; move it to fetch {model_id}"
        raise InputError(message, request.data_directory / component)

    hub = HfApi(endpoint=request.hub_url)
    check_url(hub.endpoint)
    download_directory = directory.create_download_directory(component)

    def download_snapshot() -> tuple[str | None, list[RepoFile]]:
        with _translate_hub_errors(model_id, hub.endpoint):
            revision = hub.model_info(model_id, timeout=TIMEOUT_SECONDS).sha
            tree = hub.list_repo_tree(model_id, revision=revision)
            files = _select_files([item for item in tree if isinstance(item, RepoFile)], model_id)
            logger.info("Downloading %s (%s)", model_id, _format_size(files))
            patterns = [glob.escape(file.path) for file in files]
            hub.snapshot_download(
                model_id, revision=revision, local_dir=download_directory, allow_patterns=patterns
            )
            return revision, files

    revision, files = run_with_retries(download_snapshot)
    sources = []
    for file in files:
        url = hf_hub_url(model_id, file.path, revision=revision, endpoint=hub.endpoint)
        _verify_checksum(download_directory / file.path, file, url)
        sources.append(describe_download(url, download_directory / file.path))
    with directory.create_staging_directory(component) as staging_directory:
        for file in files:
            (download_directory / file.path).replace(staging_directory / file.path)
        if _filter_files(files, PICKLE_PATTERNS):
            logger.info("Converting the weights of %s to safetensors", model_id)
            try:
                convert_weights(staging_directory)
            except InputError as error:
                raise InputError(error.cause, model_id) from error
        entry = ManifestEntry(settings={"name": model_id}, sources=sources)
        directory.install_component(component, entry, {component: staging_directory})
    return f"{model_id}, {_format_size(files)}"


def _select_files(files: list[RepoFile], model_id: str) -> list[RepoFile]:
    """Return the configuration, tokenizer and weight `files`, preferring safetensors to pickle."""
    weights = _filter_files(files, SAFETENSORS_PATTERNS) or _filter_files(files, PICKLE_PATTERNS)
    if not weights:
        message = "has neither model.safetensors nor pytorch_model.bin; use another --encoder"
        raise InputError(message, model_id)
    return _filter_files(files, CONFIG_PATTERNS + VOCABULARY_PATTERNS) + weights


def _filter_files(files: list[RepoFile], patterns: tuple[str, ...]) -> list[RepoFile]:
    return [
        file
        for file in files
        if "/" not in file.path and any(fnmatchcase(file.path, pattern) for pattern in patterns)
    ]


def _format_size(files: list[RepoFile]) -> str:
    return f"{sum(file.size for file in files) / MEGABYTE:,.0f} MB"


def _verify_checksum(path: Path, file: RepoFile, url: str) -> None:
    """Delete `path` and raise unless it matches the LFS SHA-256 or the git blob ID of `file`."""
    if file.lfs:
        actual, expected = compute_checksum(path), file.lfs.sha256
    else:
        blob = b"blob %d\0" % file.size + path.read_bytes()
        actual, expected = hashlib.sha1(blob, usedforsecurity=False).hexdigest(), file.blob_id
    if actual != expected:
        path.unlink()
        message = f"the download does not match its checksum: {actual}, expected {expected}"
        raise InvalidDownloadError(message, url)


@contextmanager
def _translate_hub_errors(model_id: str, endpoint: str) -> Iterator[None]:
    """Re-raise the multi-line exceptions of huggingface_hub as one-line `InputError`s."""
    with translate_transport_errors(endpoint):
        try:
            yield
        except OfflineModeIsEnabled as error:
            raise InputError("cannot be fetched while HF_HUB_OFFLINE is set", model_id) from error
        except HfHubHTTPError as error:
            status_error = HttpStatusError(error.response, model_id)
            if not status_error.is_transient:
                status_error.cause += "; check --encoder, and log in if the model is gated"
            raise status_error from error
        except (OSError, ValueError, XetDownloadError) as error:
            message = f"cannot be fetched: {' '.join(str(error).split())}"
            raise InputError(message, model_id) from error
