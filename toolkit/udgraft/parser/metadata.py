"""The layout, training record and checksums of a model directory. This module imports no torch."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from udgraft.errors import InputError
from udgraft.io.files import (
    compute_checksum,
    compute_fingerprint,
    link_or_copy_file,
    path_exists,
    read_json,
    strip_compression_suffix,
    write_json,
)
from udgraft.io.versioning import read_versioned_json
from udgraft.runs.recipe import ModelSettings
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.catalogue import get_language_code
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.languages import resolve_language
from udgraft.treebank.sentence import Sentence

FORMAT_VERSION = 1
METADATA_FILE = "udgraft.json"
HEADS_FILE = "heads.safetensors"
ENCODER_DIRECTORY = "encoder"
PIPELINE_DIRECTORY = "pipeline"
INVENTORIES_FILE = "labels.json"
VECTORS_FILE = "vectors.safetensors"
SENTENCE_HASHES_FILE = "training-sentences.npy"
SUBWORDS_FILE = "training-subwords.safetensors"
UNKNOWN_LANGUAGE = "und"

# UD's train and test splits share sentences by chance: 13% of the test split in Korean-GSD.
MIN_DISTINCTIVE_WORDS = 5
MIN_TRAINED_FRACTION = 0.1

# In each tuple of alternatives, transformers reads the first group of patterns that has a file.
_CONFIG_PATTERNS = ("config.json", "tokenizer_config.json", "*_tokens*.json")
_TOKENIZER_PATTERNS = (("tokenizer.json",), ("vocab.*", "merges.txt", "*.model"))
_WEIGHT_PATTERNS = (("model*.safetensors*",), ("pytorch_model*.bin*",))
_MIN_CACHED_CHECKSUM_BYTES = 2**24

# The labels of each tag column and of "deprel". Those of "lemma" are edit scripts.
Labels = dict[str, list[str]]


class TrainingSource(BaseModel, frozen=True):
    """A treebank or file in a model's training data, with the size of the sample that was used."""

    name: str
    licence: str
    sentences: int
    words: int
    language: str = ""  # UD's language code, if it is known
    synthetic_sentences: int = 0  # how many of `sentences` a model labelled


class Distillation(BaseModel, frozen=True):
    """The origin of a model that `udgraft distill` made."""

    language: str
    teacher: str  # `compute_network_checksum` of the large model


class ModelMetadata(BaseModel):
    """The contents of `udgraft.json`."""

    format: int = FORMAT_VERSION
    settings: ModelSettings
    sources: list[TrainingSource]
    labels: Labels
    chosen_on: list[str] = []  # the languages whose dev sets selected the saved epoch
    checksums: dict[str, int] = {}  # the CRC-32 of each binary file, by its relative path
    has_pipeline: bool = False  # if true, the model is incomplete without `pipeline/`
    scores: dict[str, dict[str, float]] = {}  # F1 in percent, by data set and metric
    exported_languages: list[str] = []  # those whose vocabulary `udgraft export` retained
    distillation: Distillation | None = None  # if set, the encoder is a `WordEncoder`


def read_model_metadata(model_directory: Path) -> ModelMetadata:
    """Return a model's metadata without loading its weights."""
    path = model_directory / METADATA_FILE
    if not path_exists(path):
        nested = model_directory / "model"
        hint = f"; did you mean {nested}?" if (nested / METADATA_FILE).is_file() else ""
        raise InputError(f"not a model directory: it has no {METADATA_FILE}{hint}", model_directory)
    return read_versioned_json(path, ModelMetadata, "model", FORMAT_VERSION)


def check_required_files(model_directory: Path, relative_paths: Iterable[str] = ()) -> None:
    """Raise `InputError` if one of `relative_paths`, or a recorded pipeline, is missing."""
    if read_model_metadata(model_directory).has_pipeline:
        relative_paths = [*relative_paths, f"{PIPELINE_DIRECTORY}/pipeline.json"]
    for relative_path in relative_paths:
        if not path_exists(model_directory / relative_path):
            message = f"incomplete model: {relative_path} is missing; copy the model again"
            raise InputError(message, model_directory)


def load_pipeline(model_directory: Path) -> Pipeline:
    """Return the model's pipeline, or the default one if it was saved without any."""
    check_required_files(model_directory)
    return Pipeline.load(model_directory / PIPELINE_DIRECTORY)


def save_pipeline(model_directory: Path, pipeline: Pipeline) -> None:
    """Replace the pipeline of a saved model, and record that the model requires it."""
    pipeline.save(model_directory / PIPELINE_DIRECTORY)
    path = model_directory / METADATA_FILE
    write_json(path, read_json(path) | {"has_pipeline": True})


def list_network_files(model_directory: Path) -> list[Path]:
    """Return the paths of a model's files, excluding its pipeline."""
    entries = (e for e in model_directory.iterdir() if not e.name.endswith(PIPELINE_DIRECTORY))
    return sorted(path for e in entries for path in (e, *e.rglob("*")) if path.is_file())


def link_model_files(model_directory: Path, destination: Path) -> None:
    """Hard-link a model's weights into `destination` if possible, and copy its editable files.

    The pipeline is left out.
    """
    for source in list_network_files(model_directory):
        target = destination / source.relative_to(model_directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy_file(source, target)


def compute_network_checksum(model_directory: Path) -> str:
    """Return a checksum of a model that attaching or replacing its pipeline does not change."""
    checksums = {
        str(path.relative_to(model_directory)): compute_checksum(path)
        for path in list_network_files(model_directory)
    }
    fields = read_json(model_directory / METADATA_FILE) if METADATA_FILE in checksums else {}
    if isinstance(fields, dict) and fields.pop("has_pipeline", None) is not None:
        text = json.dumps(fields, indent=2, ensure_ascii=False) + "\n"  # As `write_json` has it.
        checksums[METADATA_FILE] = hashlib.sha256(text.encode()).hexdigest()
    return compute_fingerprint(checksums)


def get_source_language(source: TrainingSource) -> str:
    """Return the canonical code of the language of `source`, or "" if it is unknown."""
    with suppress(InputError):
        if label := source.language or get_language_code(Path(source.name)):
            return resolve_language(label).code
    return ""


def get_text_language(source: TrainingSource) -> str:
    """Return `get_source_language`, or for a synthetic treebank the code in its file name."""
    match = re.fullmatch(r"synthetic ([\w-]+)\.conllu\S*", source.name)
    return get_source_language(
        source.model_copy(update={"language": match[1]}) if match else source
    )


def get_target_languages(metadata: ModelMetadata) -> list[str]:
    """Return the codes of the exported languages, else of those with synthetic trees, else all."""
    synthetic = [source for source in metadata.sources if source.name.startswith("synthetic ")]
    codes = {*map(get_text_language, synthetic or metadata.sources)} - {""}
    codes = {metadata.distillation.language} if metadata.distillation else codes
    return metadata.exported_languages or sorted(codes)


def get_trained_languages(metadata: ModelMetadata) -> dict[str, str]:
    """Map the code of each language whose gold trees the model trained on to a source's name."""
    return {
        code: source.name
        for source in metadata.sources
        if source.synthetic_sentences < source.sentences and (code := get_source_language(source))
    }


def hash_sentence(sentence: Sentence) -> int:
    """Return an unsigned 64-bit hash of the word forms that ignores case and word boundaries."""
    text = normalize("NFC", "".join(sentence.forms).replace(" ", "").casefold())
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def read_sentence_hashes(model_directory: Path) -> NDArray[np.uint64]:
    """Return the sorted hashes of a model's training sentences. Older models record none."""
    if SENTENCE_HASHES_FILE not in read_model_metadata(model_directory).checksums:
        return np.empty(0, np.uint64)
    check_required_files(model_directory, [SENTENCE_HASHES_FILE])
    path = model_directory / SENTENCE_HASHES_FILE
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (ValueError, EOFError) as error:
        raise InputError("corrupt: the file is truncated; copy the model again", path) from error


def describe_training_overlap(model_directory: Path, test_paths: Iterable[Path]) -> str | None:
    """Return a message if the model trained on one of the CoNLL-U `test_paths`, else None.

    It did if `MIN_TRAINED_FRACTION` of the file's distinct sentences are training sentences.
    Short sentences do not count, nor does a minority that the treebank's train split repeats.
    """
    trained_hashes = read_sentence_hashes(model_directory)
    sources = read_model_metadata(model_directory).sources
    source_names = {strip_compression_suffix(Path(source.name)) for source in sources}
    for path in test_paths:
        lengths = {hash_sentence(s): len(s.forms) for s in read_conllu(path) if not s.lacks_text}
        hashes = np.array([*lengths], np.uint64)
        is_match = trained_hashes.searchsorted(hashes, "right") > trained_hashes.searchsorted(
            hashes
        )
        matches = {*hashes[is_match].tolist()}
        counted = {key for key in lengths if lengths[key] >= MIN_DISTINCTIVE_WORDS} or {*lengths}
        overlap, min_count = matches & counted, max(1, MIN_TRAINED_FRACTION * len(counted))
        if min_count <= len(overlap) < len(counted) / 2:
            for train_path in path.parent.glob("[!.]*-ud-train*.conllu*"):
                overlap -= {*map(hash_sentence, read_conllu(train_path))}
        if len(overlap) >= min_count:
            counts = f"{len(matches):,} of the {len(lengths):,} distinct sentences"
            return f"the model trained on {counts} in {path.name}"
        # An older model, or one that continues it, has only the names of some training files.
        if "-ud-test" in path.name and strip_compression_suffix(path) in source_names:
            return f"the model trained on {path.name}"
    return None


def compute_encoder_checksum(name_or_directory: str | Path, download: bool = False) -> str | None:
    """Return a checksum of an encoder's configuration, tokenizer and weights, wherever they are.

    Return None if they are neither in that directory nor in the Hub cache. With `download`, a
    Hub encoder that is not cached is fetched first; otherwise the network is never used.
    """
    paths = _find_encoder_files(str(name_or_directory))
    if download and not paths and not Path(name_or_directory).is_dir():
        paths = _download_encoder_files(str(name_or_directory))
    checksums = {path.name: _compute_file_checksum(path.resolve()) for path in paths}
    return compute_fingerprint(checksums) if paths else None


def _find_encoder_files(name_or_directory: str) -> list[Path]:
    """Return the local files that define an encoder, or [] if it has no local weights."""
    directory = Path(name_or_directory)
    if not directory.is_dir():
        from huggingface_hub import try_to_load_from_cache

        config_path = None
        with suppress(ValueError):  # The name is not a valid repository ID.
            config_path = try_to_load_from_cache(name_or_directory, "config.json")
        if not isinstance(config_path, str):
            return []
        directory = Path(config_path).parent

    def find_first_group(*groups: Iterable[str]) -> list[Path]:
        matches = ([*chain.from_iterable(map(directory.glob, group))] for group in groups)
        return next(filter(None, matches), [])

    weights = find_first_group(*_WEIGHT_PATTERNS)
    tokenizer = find_first_group(*_TOKENIZER_PATTERNS)
    return weights and weights + tokenizer + find_first_group(_CONFIG_PATTERNS)


def _download_encoder_files(name: str) -> list[Path]:
    import httpx2
    from huggingface_hub import snapshot_download

    for weight_patterns in _WEIGHT_PATTERNS:
        patterns = [*_CONFIG_PATTERNS, *chain(*_TOKENIZER_PATTERNS), *weight_patterns]
        try:
            snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
        except (OSError, ValueError, httpx2.HTTPError) as error:
            details = " ".join(str(error).split())
            raise InputError(f"the encoder cannot be opened: {details}", name) from error
        if paths := _find_encoder_files(name):
            return paths
    return []


def _compute_file_checksum(path: Path) -> str:
    """Return a file's SHA-256, without reading a large file twice."""
    if path.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", path.name):
        return path.name  # The Hub cache names each large file by its SHA-256.
    status = path.stat()
    if status.st_size < _MIN_CACHED_CHECKSUM_BYTES:
        return compute_checksum(path)
    return _compute_cached_checksum(path, status.st_size, status.st_ctime_ns)


@cache
def _compute_cached_checksum(path: Path, *cache_key: int) -> str:
    return compute_checksum(path)
