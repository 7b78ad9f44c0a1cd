"""The stage keys of format 1, by which the finished stages of a stored run are recognised.

Format 1 recorded only the settings that differed from their defaults, and no stage version.
"""

import tomllib
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from udgraft.data.pipeline_data import PipelineTrainingData
from udgraft.io.files import path_exists, read_json
from udgraft.runs.recipe import Recipe
from udgraft.runs.records import Json
from udgraft.text.filtering import LeakFilter
from udgraft.treebank.conllu import read_conllu
from udgraft.workflows.graph import PathIdentifier, Stage, select_settings
from udgraft.workflows.text_stages import AlignmentStage, ParallelInputStage, TextInputStage
from udgraft.workflows.training_stages import AdaptationTextStage, AdaptStage, TrainStage
from udgraft.workflows.treebank_stages import EmStage, ParseStage, TreesStage


def get_format_1_inputs(stage: Stage, identify: PathIdentifier) -> Json:
    """Return the `inputs` that a format-1 `run.json` recorded for `stage`."""
    inputs = get_format_1_settings(stage, identify)
    paths: list[Path | None] = []
    match stage:
        case AdaptStage():
            inputs["texts"] = [*map(identify, stage.texts)]
        case TrainStage():
            inputs["init"] = stage.initial_model and identify(stage.initial_model)
            inputs["adapted encoder"] = stage.adapted_encoder and identify(stage.adapted_encoder)
            inputs["pipeline"] = stage.pipeline_data and _describe_pipeline(
                stage.pipeline_data, identify
            )
        case ParseStage():
            inputs["teacher"], paths = identify(stage.teacher), [stage.sentences]
        case EmStage():
            paths = [stage.parsed, stage.arc_scores, stage.translated]
        case TreesStage():
            inputs["teacher"] = identify(stage.teacher)
            paths = [stage.translated, stage.unlabelled, stage.bigram]
    return inputs | {path.name: identify(path) for path in paths if path}


def get_format_1_settings(stage: Stage, identify: PathIdentifier) -> Json:
    """Return the part of the format-1 key that `augment` and `experiment` had in common."""
    recipe = stage.recipe
    match stage:
        case AlignmentStage() | ParseStage() | TreesStage() if recipe.lexicon.max_words:
            return _omit_defaults(recipe, "lexicon")  # No format-1 stage has this key.
        case TextInputStage():
            return _get_text_settings(stage, identify)
        case AdaptStage():
            encoder = select_settings(recipe, "model.encoder", "model.layers")
            return encoder | _omit_defaults(recipe, "seed", "adapt")
        case TrainStage():
            key = stage.get_key(identify)
            for treebank in [*key["train"].values(), *key["dev"].values()]:
                if morph := treebank.pop("morph"):
                    treebank["morph"] = _select_changed(morph, read_format_1_defaults()["morph"])
            # A format-1 model stays valid, and parses as before, if its recipe gained these.
            model = recipe.model.model_copy(
                update={"ud_constraints": False, "transliterate": False}
            )
            recipe = recipe.model_copy(update={"model": model})
            settings = _omit_defaults(recipe, "seed", "model", "dropout", "training")
            if recipe.data.tags_only:
                settings["tags only"] = True
            if recipe.data.vectors:
                settings["vectors"] = [key["vectors"], recipe.data.vector_words]
            return settings | {
                "train": key["train"],
                "dev": key["dev"],
                "updates": stage.step_count,
            }
        case EmStage():
            return _omit_defaults(recipe, "seed", "em") | {"guided": stage.is_guided}
        case TreesStage() if recipe.augment.method == "graft":
            return _omit_defaults(recipe, "augment", "projection")
        case TreesStage():
            return select_settings(recipe, "augment.method", "augment.sentences")
    return {}


def get_format_1_pipeline_settings(data: PipelineTrainingData) -> Json:
    settings = _omit_defaults(data.recipe, "pipeline").get("pipeline", {})
    settings.pop("analyser", None)
    file_counts = [len(paths) for paths in (data.treebanks, data.raw, data.held_out)]
    return settings | {"language": data.language, "seed": data.recipe.seed, "files": file_counts}


def has_leaked_outputs(stage: Stage, directory: Path) -> bool:
    """Return whether the format-1 leak filter let a dev or test sentence into the outputs."""
    if not (isinstance(stage, TextInputStage) and stage.held_out):
        return False
    texts: list[str] = []
    for path in filter(path_exists, stage.get_outputs(directory)):
        if isinstance(stage, AdaptationTextStage):
            texts += map(" ".join, read_json(path)["sentences"])
        elif path.suffix == ".conllu":
            texts += (sentence.get_comment("text") or "" for sentence in read_conllu(path))
    return bool(texts) and any(map(LeakFilter.from_files(stage.held_out).is_leak, texts))


def _get_text_settings(stage: TextInputStage, identify: PathIdentifier) -> Json:
    recipe = stage.recipe
    settings = _omit_defaults(recipe, "seed", "text") | {
        "held out": [*map(identify, stage.held_out)]
    }
    if _omit_defaults(stage.segmenter_data.recipe, "pipeline"):
        settings["pipeline"] = _describe_pipeline(stage.segmenter_data, identify)
    if isinstance(stage, ParallelInputStage):
        paths = (path for c in stage.corpora for path in (c.target, *c.sources.values()))
        settings |= _omit_defaults(recipe, "projection")
        settings["parallel"] = {path.name: identify(path) for path in paths}
    if stage.kind != "alignment":
        settings["raw"] = identify(stage.raw_text)
    word_lists = stage.word_lists if isinstance(stage, ParallelInputStage) else []
    if imported := [*stage.segmenter_data.raw[1:], *chain(*word_lists)]:  # Format 1 had none.
        settings["imported"] = [*map(identify, imported)]
    if isinstance(stage, AdaptationTextStage):
        keys = ("adapt.sentences", "adapt.new_words", "adapt.least_unknown", "model.encoder")
        return settings | select_settings(recipe, *keys)
    return settings | {"sentences": recipe.augment.sentences}


def _describe_pipeline(data: PipelineTrainingData, identify: PathIdentifier) -> Json:
    return get_format_1_pipeline_settings(data) | {"sums": [*map(identify, data.files)]}


def _omit_defaults(recipe: Recipe, *tables: str) -> Json:
    """Return the settings in `tables` that differ from their format-1 defaults."""
    return _select_changed(select_settings(recipe, *tables), read_format_1_defaults())


@cache
def read_format_1_defaults() -> Json:
    return tomllib.loads(Path(__file__).with_name("format-1-defaults.toml").read_text("utf-8"))


def _select_changed(values: Json, defaults: Json) -> Json:
    changed: dict[str, Any] = {}
    for key, value in values.items():
        if value != defaults[key]:
            changed[key] = (
                _select_changed(value, defaults[key]) if isinstance(defaults[key], dict) else value
            )
    return changed
