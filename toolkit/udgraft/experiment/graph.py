"""The stage graph of an experiment, in which a stage's directory is named by a hash of its key.

Arms therefore share every stage that they can, and a changed setting replaces no finished stage.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from udgraft.experiment.plan import DONE_FILE, STAGES_DIRECTORY
from udgraft.experiment.sharing import find_shared_stage, link_shared_stage, record_stage_history
from udgraft.experiment.stages import (
    CoverageStage,
    PipelineStage,
    PredictionsStage,
    ScoresStage,
    TestSetsStage,
)
from udgraft.io.files import (
    compute_fingerprint,
    path_exists,
    read_json,
    remove_path,
    remove_temporary_files,
    write_json,
)
from udgraft.io.logging import logger
from udgraft.runs.records import Json, get_package_versions
from udgraft.workflows.graph import HASH_LENGTH, PlannedStage, Stage, StageGraph, StagePlan
from udgraft.workflows.migration import (
    get_format_1_pipeline_settings,
    get_format_1_settings,
    has_leaked_outputs,
)
from udgraft.workflows.text_stages import AlignmentStage, TextInputStage
from udgraft.workflows.training_stages import AdaptStage, TrainStage
from udgraft.workflows.treebank_stages import EmStage, ParseStage, TreesStage

# A format-1 directory keeps its name. This file in it holds the key hash that it now stands for.
MIGRATION_FILE = "key-hash.json"


class HashedPathGraph(StageGraph):
    def __init__(
        self, run_directory: Path, plan: StagePlan | None = None, *, offline: bool = False
    ):
        self._root = run_directory.resolve() / STAGES_DIRECTORY
        super().__init__(run_directory, plan, offline=offline)
        self._names = {_get_name_hash(path.name): path.name for path in self._root.glob("*-*")}
        self._format_1_hashes: dict[str, str] = {}  # by stage name
        self.language_codes: list[str] = []  # in the order of the recipe

    def identify_path(self, path: Path) -> str:
        return self._identify_planned_path(path)

    def get_results(self, planned: PlannedStage) -> Json | None:
        path = self._root / planned.name / DONE_FILE
        return read_json(path) if path_exists(path) else None

    def was_started(self, planned: PlannedStage) -> bool:
        return path_exists(self._root / planned.name)

    def get_lock_path(self, planned: PlannedStage) -> Path:
        return self._root / planned.name / ".claim"

    def prepare_run(self) -> None:
        """Migrate format-1 stages, delete the scores of unfinished models, and share stages."""
        unfinished = {planned.name for planned in self.list_unfinished_stages()}
        for planned in self.stages.values():
            marker = planned.directory / MIGRATION_FILE
            if _get_name_hash(planned.name) != planned.key_hash and not path_exists(marker):
                write_json(marker, planned.key_hash)
            # On other hardware, the new model differs from the one that was scored.
            if planned.name.startswith("scores-") and unfinished.intersection(planned.needs):
                remove_path(planned.directory)
        for planned in self.get_ordered_stages():
            self.reuse_stage(planned)

    def find_reusable_stages(self) -> dict[str, Path]:
        sources: dict[str, Path] = {}
        for planned in self.list_unfinished_stages():
            if source := self._find_source(planned, sources):
                sources[planned.name] = source
        return sources

    def reuse_stage(self, planned: PlannedStage) -> None:
        if source := self._find_source(planned, {}):
            link_shared_stage(source, planned)
            logger.info("Reusing %s.", source)

    @contextmanager
    def open_stage(self, planned: PlannedStage) -> Iterator[Json]:
        remove_temporary_files(planned.directory)
        record_stage_history(planned)
        key, results = planned.load_stage().get_key(self.identify_path), Json()
        yield results
        record = results | {"versions": get_package_versions(), "inputs": key}
        write_json(planned.directory / DONE_FILE, record)

    def _find_source(self, planned: PlannedStage, sources: dict[str, Path]) -> Path | None:
        """Return another run's copy of `planned`. `sources` has those of its unfinished needs."""
        needs = map(self.stages.__getitem__, planned.needs)
        return find_shared_stage(
            planned, {need.key_hash: sources.get(need.name, need.directory) for need in needs}
        )

    def _locate_stage(
        self, stage: Stage, label: str, key_hash: str, directory: Path
    ) -> tuple[str, Path]:
        name = self._names.get(key_hash)
        if name not in self.stages:
            old_hash = self._compute_format_1_hash(stage, label.partition("-")[0])
            old_name = self._names.get(old_hash)
            if old_name and not self._can_adopt(stage, self._root / old_name, key_hash):
                old_hash, old_name = "", None  # Then no stage that depends on it is adopted either.
            name = self._names[key_hash] = name or old_name or f"{label}-{key_hash}"
            self._format_1_hashes[name] = old_hash
        return str(name), self._root / str(name)

    def _register_stage(self, planned: PlannedStage) -> None:
        # A format-1 plan stores no directory, and any run may have been moved.
        super()._register_stage(planned.model_copy(update={"directory": self._root / planned.name}))

    def _get_owned_paths(self, planned: PlannedStage) -> list[Path]:
        return [planned.directory]

    def _can_adopt(self, stage: Stage, directory: Path, key_hash: str) -> bool:
        if path_exists(directory / MIGRATION_FILE):
            return read_json(directory / MIGRATION_FILE) == key_hash
        return directory.name not in self.stages and not has_leaked_outputs(stage, directory)

    def _compute_format_1_hash(self, stage: Stage, kind: str) -> str:
        def identify(path: Path) -> str:
            if name := self.get_producer(path):
                return str(self._format_1_hashes[name] / path.relative_to(self._root / name))
            return self.compute_file_checksum(path)

        def get_language_index(path: Path) -> int:
            code = self.stages[str(self.get_producer(path))].fields["language"]
            return self.language_codes.index(code)

        if isinstance(stage, AdaptStage):  # Format 1 did not sort the texts by language code.
            stage = stage.model_copy(update={"texts": sorted(stage.texts, key=get_language_index)})
        settings, paths = _get_format_1_inputs(stage, get_format_1_settings(stage, identify))
        inputs = {"kind": kind, "settings": settings, "reads": [identify(p) for p in paths if p]}
        return compute_fingerprint(inputs)[:HASH_LENGTH]


def _get_name_hash(name: str) -> str:
    return name.rpartition("-")[2]


def _get_format_1_inputs(stage: Stage, settings: Json) -> tuple[Json, list[Path | None]]:
    """Return the settings and the input paths from which format 1 hashed a stage's name."""
    match stage:
        case AlignmentStage():
            paths = [path for c in stage.corpora for path in (c.target, *c.sources.values())]
            return settings | {"language": stage.language}, [*paths]
        case TextInputStage():
            return settings | {"language": stage.language}, [stage.raw_text]
        case AdaptStage():
            return settings, [*stage.texts]
        case TrainStage():
            reference = stage.reference_record and stage.reference_record.with_name("model")
            settings["share"] = reference and stage.step_ratio
            settings["continues"] = bool(stage.initial_model)
            paths = [path for treebank in stage.sources.train for path in treebank.paths]
            return settings, [stage.initial_model or stage.adapted_encoder, reference, *paths]
        case ParseStage():
            return settings, [stage.teacher, stage.sentences]
        case EmStage():
            return settings, [stage.parsed, stage.translated]
        case TreesStage(evidence=None):
            return settings, [stage.teacher, stage.unlabelled, stage.translated, stage.bigram]
        case TestSetsStage():
            settings = {"own": [*stage.target_files], "others": [*stage.other_files]}
            settings |= {"words": stage.max_other_words, "folds": stage.fold_count}
            files = (stage.target_files | stage.other_files).values()
            return settings | {"seed": stage.recipe.seed}, [p for paths in files for p in paths]
        case PipelineStage():
            return get_format_1_pipeline_settings(stage.data), [*stage.data.files]
        case ScoresStage():
            inputs = [path for part in stage.test_sets for path in (part.gold, part.pipeline)]
            return {"from text": stage.from_text}, [stage.model, *inputs]
        case PredictionsStage():
            return {}, [path for pair in stage.gold_and_predicted.values() for path in pair]
        case CoverageStage():
            files = (stage.target_files | stage.source_files).values()
            return {}, [stage.model, *(path for paths in files for path in paths)]
    return settings, []
