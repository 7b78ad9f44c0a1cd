"""Saving and loading a model as one relocatable directory of safetensors and JSON."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from udgraft.errors import InputError
from udgraft.io.files import path_exists, write_atomically, write_json
from udgraft.parser.card import CARD_FILE, write_model_card
from udgraft.parser.encoder import Encoder
from udgraft.parser.inventory import load_model_inventories, save_inventories
from udgraft.parser.metadata import (
    ENCODER_DIRECTORY,
    HEADS_FILE,
    INVENTORIES_FILE,
    METADATA_FILE,
    PIPELINE_DIRECTORY,
    SENTENCE_HASHES_FILE,
    SUBWORDS_FILE,
    VECTORS_FILE,
    Distillation,
    ModelMetadata,
    TrainingSource,
    check_required_files,
    read_model_metadata,
    read_sentence_hashes,
)
from udgraft.parser.model import ParserModel
from udgraft.parser.tokenization import WordVectors
from udgraft.parser.word_encoder import WordEncoder
from udgraft.text.pipeline import Pipeline

# Without the tokenizer files, transformers silently creates a tokenizer with an empty vocabulary.
_ENCODER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")


def save_model(
    model_directory: Path,
    model: ParserModel,
    sources: Iterable[TrainingSource],
    pipeline: Pipeline | None = None,
    dev_languages: Iterable[str] = (),
    *,
    sentence_hashes: ArrayLike = (),
    subword_ids: Mapping[str, set[int]] = {},
    scores: dict[str, dict[str, float]] | None = None,
    init: Path | None = None,
    distillation: Distillation | None = None,
) -> None:
    """Write `model` atomically, with the training record of the model `init` added to its own.

    `dev_languages` are those whose dev sets selected the epoch. `sentence_hashes` holds
    `hash_sentence` of every training sentence, and `subword_ids` each language's token IDs.
    `distillation` is given if `init` is the large model, whose token IDs are different.
    """
    hashes = np.asarray(sentence_hashes, np.uint64)
    if init:
        initial = read_model_metadata(init)
        sources, dev_languages = [*initial.sources, *sources], [*initial.chosen_on, *dev_languages]
        hashes = np.concatenate([hashes, read_sentence_hashes(init)])
        known_ids = {} if distillation else read_training_subwords(init)
        distillation = distillation or initial.distillation
        subword_ids = known_ids | {c: i | known_ids.get(c, set()) for c, i in subword_ids.items()}
    metadata = ModelMetadata(
        settings=model.settings,
        sources=_merge_sources(sources),
        labels=model.labels,
        chosen_on=sorted({*dev_languages}),
        has_pipeline=pipeline is not None,
        distillation=distillation,
        scores=scores or {},
    )
    with write_atomically(model_directory) as directory:
        model.encoder.save(directory / ENCODER_DIRECTORY, init and init / ENCODER_DIRECTORY)
        save_file(model.heads.state_dict(), directory / HEADS_FILE)
        np.save(directory / SENTENCE_HASHES_FILE, np.unique(hashes))
        write_training_subwords(directory, subword_ids)
        write_model_card(directory, metadata)
        if model.vectors:
            model.vectors.save(directory / VECTORS_FILE)
        if model.inventories:
            save_inventories(directory / INVENTORIES_FILE, model.inventories)
            metadata.checksums[INVENTORIES_FILE] = compute_crc32(directory / INVENTORIES_FILE)
        if pipeline:
            pipeline.save(directory / PIPELINE_DIRECTORY)
        for path in [*sorted(directory.rglob("*.safetensors")), directory / SENTENCE_HASHES_FILE]:
            metadata.checksums[path.relative_to(directory).as_posix()] = compute_crc32(path)
        copy_file_permissions(directory, reference_name=CARD_FILE)
        write_json(directory / METADATA_FILE, metadata.model_dump())


def write_training_subwords(directory: Path, subword_ids: Mapping[str, Iterable[int]]) -> None:
    """Record the token IDs of each language, by which `udgraft export` selects a vocabulary."""
    tensors = {c: torch.tensor(sorted(ids), dtype=torch.int32) for c, ids in subword_ids.items()}
    save_file(tensors, directory / SUBWORDS_FILE)


def read_training_subwords(model_directory: Path) -> dict[str, set[int]]:
    """Return the token IDs in each language's training text. Older models record none."""
    if SUBWORDS_FILE not in read_model_metadata(model_directory).checksums:
        return {}
    return {c: {*ids.tolist()} for c, ids in load_file(model_directory / SUBWORDS_FILE).items()}


def copy_file_permissions(directory: Path, reference_name: str) -> None:
    """Give each weight file the mode of `reference_name`, since safetensors writes mode 0600."""
    for path in directory.rglob("*.safetensors"):
        path.chmod((directory / reference_name).stat().st_mode)


def load_model(model_directory: Path) -> ParserModel:
    """Verify a model's files, and return it on the CPU in evaluation mode."""
    metadata = read_model_metadata(model_directory)
    _check_integrity(model_directory, metadata)
    vectors_path, heads_path = model_directory / VECTORS_FILE, model_directory / HEADS_FILE
    vectors = WordVectors.load(vectors_path) if path_exists(vectors_path) else None
    load_encoder = WordEncoder.load_directory if metadata.distillation else Encoder.load
    encoder = load_encoder(model_directory / ENCODER_DIRECTORY)
    model = ParserModel(encoder, metadata.settings, metadata.labels, vectors)
    model.inventories = load_model_inventories(model_directory)
    try:
        model.heads.load_state_dict(load_file(heads_path))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"corrupt: {' '.join(str(error).split())}", heads_path) from error
    return model.eval()


def _merge_sources(sources: Iterable[TrainingSource]) -> list[TrainingSource]:
    """Return one source for each name: the one with the most words."""
    by_name: dict[str, TrainingSource] = {}
    for source in sources:
        by_name[source.name] = max(by_name.get(source.name, source), source, key=lambda s: s.words)
    return [*by_name.values()]


def _check_integrity(model_directory: Path, metadata: ModelMetadata) -> None:
    """Raise `InputError` for a partial copy, which could otherwise load and parse at random."""
    encoder_files = (f"{ENCODER_DIRECTORY}/{name}" for name in _ENCODER_FILES)
    check_required_files(model_directory, [*encoder_files, HEADS_FILE, *metadata.checksums])
    if not any((model_directory / ENCODER_DIRECTORY).glob("model*.safetensors")):
        message = f"incomplete model: {ENCODER_DIRECTORY}/model.safetensors is missing"
        raise InputError(f"{message}, and pickled weights are never loaded", model_directory)
    for name, expected in metadata.checksums.items():
        if compute_crc32(model_directory / name) != expected:
            message = "corrupt: the file is truncated or modified; copy the model again"
            raise InputError(message, model_directory / name)


def compute_crc32(path: Path) -> int:
    """Return a file's CRC-32. It is several times as fast as SHA-256, and runs at every load."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**18):
            crc = zlib.crc32(block, crc)
    return crc
