"""Replacement of a trained model's pipeline, without retraining the parser."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from udgraft.data.pipeline_data import PipelineTrainingData
from udgraft.errors import InputError
from udgraft.io.files import is_output_record, path_exists, write_atomically
from udgraft.io.logging import log_warning
from udgraft.io.outputs import guard_output
from udgraft.parser.metadata import (
    METADATA_FILE,
    PIPELINE_DIRECTORY,
    link_model_files,
    load_pipeline,
    read_model_metadata,
    save_pipeline,
)
from udgraft.runs.recipe import PipelineSettings, Recipe
from udgraft.text.pipeline import RULES_DIRECTORY, Pipeline
from udgraft.text.tokenization import has_clitic_rules
from udgraft.treebank.catalogue import get_language_code
from udgraft.treebank.languages import is_iso_code, resolve_language


def attach_pipeline(
    model_directory: Path,
    recipe: Recipe,
    *,
    treebanks: Sequence[Path] = (),
    raw: Sequence[Path] = (),
    held_out: Sequence[Path] = (),
    data_directory: Path | None = None,
    language: str = "",
    output_directory: Path | None = None,
    overwrite: bool = False,
) -> Path:
    """Train the pipeline of `recipe` for a model, and return the directory of the result.

    The model is modified in place unless `output_directory` is given.
    """
    read_model_metadata(model_directory)
    settings = recipe.pipeline
    if treebanks and settings.segmenter != "trained":
        raise InputError(f"--train requires pipeline.segmenter=trained, not {settings.segmenter}")
    stored = _load_stored_pipeline(model_directory)
    code = next(filter(None, map(get_language_code, treebanks)), "")
    code = _resolve_language_option(language, bool(raw), stored) if language else code
    training_data = PipelineTrainingData(recipe, code, treebanks, [], []).add_raw_text(
        raw, held_out=held_out, data_directory=data_directory
    )
    destination = output_directory or model_directory / PIPELINE_DIRECTORY
    if output_directory:
        _check_output_directory(output_directory, model_directory)
    elif not overwrite:
        _check_components_are_replaced(model_directory, stored.settings, settings)
        # An older udgraft wrote no output record. Only a rule file there can be a user's edit.
        has_record = any(map(is_output_record, destination.glob(".*")))
        overwrite = not has_record and not path_exists(destination / RULES_DIRECTORY)
    for path in (model_directory, *training_data.files):
        if path.resolve().is_relative_to(destination.resolve()):
            raise InputError(f"is an input inside {destination}, which would be replaced", path)
    if settings.analyser and not raw:
        log_warning("pipeline.analyser is less accurate without --raw text to rank its analyses")

    with guard_output(destination, overwrite=overwrite):
        pipeline = training_data.train_pipeline()
        pipeline = replace(
            pipeline,
            orthographies={**stored.orthographies, **pipeline.orthographies},
            target_languages=stored.target_languages,
        )
        if output_directory is None:
            save_pipeline(model_directory, pipeline)
            return model_directory
        with write_atomically(output_directory) as temporary:
            link_model_files(model_directory, temporary)
            save_pipeline(temporary, pipeline)
    return output_directory


def _resolve_language_option(label: str, has_raw_text: bool, stored: Pipeline) -> str:
    """Return the code for `--lang`. A typo would silently disable its clitic rules."""
    language = resolve_language(label)
    if not is_iso_code(language.code):
        raise InputError(f"--lang {label!r} is not an ISO 639 code or name; correct it or omit it")
    if not (
        has_raw_text or has_clitic_rules(language.code) or language.code in stored.orthographies
    ):
        log_warning(f"--lang {label} has no effect: there are no clitic rules for {language.name}")
    return language.code


def _load_stored_pipeline(model_directory: Path) -> Pipeline:
    try:
        return load_pipeline(model_directory)
    except InputError:  # A corrupt pipeline has no usable component.
        return Pipeline()


def _check_output_directory(output_directory: Path, model_directory: Path) -> None:
    if output_directory.resolve().is_relative_to(model_directory.resolve()):
        raise InputError("--out is inside the model directory", output_directory)
    if any(output_directory.glob("*")) and not path_exists(output_directory / METADATA_FILE):
        raise InputError("--out is not empty and is not a model directory", output_directory)


def _check_components_are_replaced(
    model_directory: Path, stored: PipelineSettings, settings: PipelineSettings
) -> None:
    """Raise `InputError` if the `stored` pipeline has a trained component that `settings` omit."""
    is_trained = {
        "segmenter": stored.segmenter in ("punkt", "trained"),
        "analyser": stored.analyser,
    }
    for key in is_trained:
        if is_trained[key] and key not in settings.model_fields_set:
            message = (
                f"its {key} would be discarded; use --set pipeline.{key}, --out or --overwrite"
            )
            raise InputError(message, model_directory)
