"""Parsing a stream of sentences on all ranks."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from udgraft.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from udgraft.errors import InputError
from udgraft.io.logging import track_progress
from udgraft.io.outputs import guard_output
from udgraft.parser.batching import iterate_chunks
from udgraft.parser.device import choose_device
from udgraft.parser.metadata import load_pipeline
from udgraft.parser.optimization import optimize_for_inference
from udgraft.parser.predictor import Predictor
from udgraft.parser.serialization import load_model
from udgraft.runs.defaults import Decoder, ParsingPrecision
from udgraft.text.pipeline import Pipeline, get_pipeline_input_files
from udgraft.text.reading import InputFormat, read_sentences
from udgraft.treebank.conllu import write_conllu
from udgraft.treebank.languages import is_iso_code, resolve_language
from udgraft.treebank.sentence import Sentence

GARBAGE_COLLECTION_THRESHOLD = 500_000


def load_predictor(
    model_directory: Path,
    process_group: ProcessGroup,
    decoder: Decoder | None = None,
    precision: ParsingPrecision = "auto",
) -> Predictor:
    """Configure the process for this rank's device, and load a model on it for inference."""
    device = choose_device(process_group)
    return load_predictor_on_device(model_directory, device, decoder, precision)


def load_predictor_on_device(
    model_directory: Path,
    device: torch.device,
    decoder: Decoder | None,
    precision: ParsingPrecision,
) -> Predictor:
    """Load a model on `device` for inference, without changing any process-wide state."""
    with torch.random.fork_rng(devices=[]):  # Constructing a layer draws random weights.
        model = load_model(model_directory).to(device)
        optimize_for_inference(model.encoder, precision)
    return Predictor(model, decoder)


def resolve_parsing_language(predictor: Predictor, label: str | None) -> str | None:
    """Return the code of `label`. Raise `InputError` if neither ISO 639 nor the model has it."""
    code = resolve_language(label).code if label else None
    known_codes = {*predictor.model.encoder.splitter.lexicons, *predictor.model.inventories}
    if code and not (is_iso_code(code) or code in known_codes):
        raise InputError(f"the language {label!r} is not an ISO 639 code or name")
    return code


def configure_pipeline(pipeline: Pipeline, predictor: Predictor, code: str | None) -> Pipeline:
    """Return `pipeline` for the language `code`, or else for those that `predictor` identifies.

    If `pipeline` keeps the input's tags, `predictor` is set to select relations that match them.
    """
    predictor.keeps_tags |= pipeline.settings.upos == "input"
    if identifier := predictor.model.encoder.splitter.language_identifier:
        pipeline.identify_language = identifier.identify_language
    return pipeline.with_language(code) if code else pipeline


def parse_file(
    model_directory: Path,
    input_path: Path,
    output_path: Path,
    *,
    input_format: InputFormat = "auto",
    decoder: Decoder | None = None,
    precision: ParsingPrecision = "auto",
    confidence: bool = False,
    language: str | None = None,
    pipeline_overrides: Mapping[str, str] | None = None,
    overwrite: bool = False,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> None:
    """Parse `input_path` on all ranks, and write CoNLL-U to `output_path` on rank zero."""
    # A pipe cannot be read twice, so a new Punkt segmenter is trained only on a regular file.
    raw_paths = [input_path] if input_path.is_file() else []
    pipeline = load_pipeline(model_directory).override_settings(pipeline_overrides or {}, raw_paths)
    inputs = [input_path, *model_directory.rglob("*"), *get_pipeline_input_files(pipeline.settings)]
    with guard_rank_zero_output(output_path, overwrite, inputs, process_group):
        predictor = load_predictor(model_directory, process_group, decoder, precision)
        code = resolve_parsing_language(predictor, language)
        pipeline = configure_pipeline(pipeline, predictor, code)
        predict = partial(predictor.parse, confidence=confidence, language=code, in_place=True)
        is_reader = process_group.is_rank_zero
        parsed = map_distributed(
            partial(pipeline.annotate_sentences, parse_sentences=predict, in_place=True),
            read_sentences(input_path, input_format, pipeline, code) if is_reader else [],
            # With several chunks in each shard, a rank's host overlaps its device.
            predictor.chunk_word_count * (1 + 7 * predictor.prefetch_count),
            process_group,
            task="Sentences parsed",
            is_streaming=True,
        )
        write_on_rank_zero(output_path, parsed, process_group)


@contextmanager
def guard_rank_zero_output(
    path: Path | None, overwrite: bool, inputs: Iterable[Path], process_group: ProcessGroup
) -> Iterator[None]:
    """Enter `guard_output` on rank zero, and raise its error on every rank."""
    guard = guard_output(path, overwrite=overwrite, inputs=inputs)
    with ExitStack() as stack:
        process_group.run_on_rank_zero(lambda: stack.enter_context(guard))
        yield


def map_distributed[R](
    function: Callable[[Any], Iterable[R]],
    sentences: Iterable[Sentence],
    words_per_rank: int,
    process_group: ProcessGroup,
    task: str,
    total: int | None = None,
    is_streaming: bool = False,
) -> Iterator[R]:
    """Apply `function` to rank zero's `sentences` on all ranks; yield the results on rank zero.

    `function` gets lists. If `is_streaming`, a single rank passes it one iterator instead.
    """
    if is_streaming and process_group.size == 1:
        results = function(sentences)
    else:
        chunks = iterate_chunks(sentences, words_per_rank * process_group.size)
        results = process_group.map_batches(function, chunks, lambda s: sum(map(len, s.forms)))
    with _defer_garbage_collection(), track_progress(task, total) as advance:
        for result in results:
            yield result
            advance(1)


@contextmanager
def _defer_garbage_collection() -> Iterator[None]:
    """Raise the collector's threshold above the number of objects in a chunk.

    They have no cycles, and by default it would scan them and torch's modules many times.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(GARBAGE_COLLECTION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def write_on_rank_zero(
    path: Path, sentences: Iterator[Sentence], process_group: ProcessGroup
) -> int:
    """Write the output of `map_distributed`, and return its length, which is 0 on other ranks."""
    if process_group.is_rank_zero:
        return write_conllu(path, sentences)
    deque(sentences, maxlen=0)  # This computes the rank's shards.
    return 0
