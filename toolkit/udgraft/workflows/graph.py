"""Stages as data, and the dependency graph that orders them and gives each a directory."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel

from udgraft.data.directory import find_encoder
from udgraft.distributed.process_group import ProcessGroup
from udgraft.errors import InputError
from udgraft.io.files import compute_checksum, compute_fingerprint
from udgraft.io.versioning import read_versioned_json
from udgraft.parser.metadata import compute_encoder_checksum, compute_network_checksum
from udgraft.runs.recipe import Recipe
from udgraft.runs.records import Json, RunDirectory
from udgraft.workflows.costs import Cost

PLAN_FORMAT_VERSION = 2
PLAN_FILE = "plan.json"
HASH_LENGTH = 10

# A stage uses all GPUs of a training job, the GPUs of one node, or a single process.
ResourceClass = Literal["train", "node", "single"]
StageState = Literal["done", "running", "stopped", "waiting"]
# Returns a string that changes whenever the contents at a path do, or None if it has none yet.
PathIdentifier = Callable[[Path], str | None]

_STAGE_TYPES: dict[str, type[Stage]] = {}


@dataclass
class StageContext:
    """What a running stage may use beside its own fields."""

    directory: Path
    process_group: ProcessGroup
    cache: dict[object, Any] = field(default_factory=dict)

    def get_cached[T](self, key: object, create: Callable[[], T]) -> T:
        """Return the object that the previous stage cached under `key`, or else `create()`."""
        if key not in self.cache:
            self.cache.clear()
            self.cache[key] = create()
        return self.cache[key]


class Stage(BaseModel, ABC, frozen=True):
    """A unit of work. Its fields are stored in `plan.json`, and are all that it may read.

    A path in a field that another stage writes makes this stage depend on that one.
    """

    kind: ClassVar[str]
    version: ClassVar[int] = 1  # Increment it when the same inputs give different outputs.
    resource_class: ClassVar[ResourceClass] = "single"
    settings: ClassVar[tuple[str, ...]] = ()  # the recipe tables and dotted keys in the stage key
    unhashed_fields: ClassVar[set[str]] = set()  # fields that do not affect the outputs
    outputs: ClassVar[tuple[str, ...]] = ()

    recipe: Recipe

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if "kind" in vars(cls):
            _STAGE_TYPES[cls.kind] = cls

    @abstractmethod
    def run(self, context: StageContext) -> Json | None:
        """Write the outputs into `context.directory`, and return the results to record."""

    @property
    def is_replaceable(self) -> bool:
        """Whether changed inputs rerun the stage in place, instead of being an error."""
        return True

    def get_outputs(self, directory: Path) -> list[Path]:
        return [directory / name for name in self.outputs]

    def check_inputs(self) -> None:
        """Raise `InputError` if the stage cannot succeed. It is called before any stage runs."""

    def estimate_cost(self, graph: StageGraph) -> Cost:
        return Cost()

    def get_key(self, identify: PathIdentifier) -> Json:
        """Return the version, resolved settings and input contents that determine the outputs."""
        fields = self.model_dump(exclude={"recipe", *self.unhashed_fields})
        if fields.get("encoder"):  # An `EncoderReference`, whose location may change.
            fields["encoder"] = fields["encoder"]["checksum"]
        settings = select_settings(self.recipe, *self.settings)
        return {"version": self.version} | settings | _replace_paths(fields, identify)

    def get_input_paths(self) -> list[Path]:
        paths: list[Path] = []
        _replace_paths(self.model_dump(exclude={"recipe"}), paths.append)
        return paths


class EncoderReference(BaseModel, frozen=True):
    source: str  # a local directory or a Hub name
    checksum: str | None  # None if its files are not available


class PlannedStage(BaseModel, frozen=True):
    name: str  # It ends in a hash of the stage's inputs.
    size: ResourceClass
    needs: list[str]
    # A format-1 plan has none of the following.
    key_hash: str = ""
    directory: Path = Path()
    record_name: str = ""
    kind: str = ""
    fields: Json = {}

    def load_stage(self) -> Stage:
        return _STAGE_TYPES[self.kind].model_validate(self.fields)


class FileIdentity(NamedTuple):
    stat_signature: list[tuple[int, int]]  # size and modification time of each file
    checksum: str


class StagePlan(BaseModel, frozen=True):
    """The contents of `plan.json`."""

    format: int = PLAN_FORMAT_VERSION
    command: str = "experiment"
    stages: list[PlannedStage]  # each after the stages that it needs
    files: dict[Path, FileIdentity] = {}  # the inputs that no stage writes
    # Set by `open_run`. The paths in `stages` are stored as given, so they may be relative.
    working_directory: Path | None = None
    run_directory: Path | None = None


class StageGraph(ABC):
    """The stages of one run. A subclass decides where their outputs and records are stored."""

    def __init__(
        self, run_directory: Path, plan: StagePlan | None = None, *, offline: bool = False
    ):
        """Start empty, or from a stored `plan`. With `offline`, no encoder is downloaded."""
        self.run_directory, self._offline = run_directory, offline
        self.stages: dict[str, PlannedStage] = {}
        self.encoder_checksums: dict[str, str] = {}
        self.files = dict(plan.files) if plan else {}
        self._planned_files = plan.files if plan else {}
        self._producers: dict[Path, str] = {}
        for planned in plan.stages if plan else ():
            self._register_stage(planned)

    def add(
        self, stage: Stage, label: str, directory: Path = Path(), record_name: str = ""
    ) -> Path:
        """Add `stage` unless an equal one exists, and return its output directory.

        `label` begins its name. Only a graph with fixed paths uses `directory` and `record_name`.
        """
        fields = stage.model_dump(mode="json", exclude={"recipe": {"arms", "grid"}})
        # The key is that of the stored form, in which 0 and 0.0 are the same value.
        key = stage.model_validate(fields).get_key(self._identify_planned_path)
        key_hash = compute_fingerprint([stage.kind, key])[:HASH_LENGTH]
        label = re.sub(r"[^\w+.]+", "-", label.strip())
        name, directory = self._locate_stage(stage, label, key_hash, directory)
        if name not in self.stages:
            needs = filter(None, map(self.get_producer, stage.get_input_paths()))
            planned = PlannedStage(
                name=name,
                size=stage.resource_class,
                needs=[*dict.fromkeys(needs)],
                key_hash=key_hash,
                directory=directory,
                record_name=record_name,
                kind=stage.kind,
                fields=fields,
            )
            self._register_stage(planned)
        return directory

    def get_producer(self, path: Path) -> str | None:
        """Return the name of the stage that writes `path`, or None for an external input."""
        return next(filter(None, map(self._producers.get, (path, *path.parents))), None)

    def get_ordered_stages(self) -> list[PlannedStage]:
        """Return the stages in dependency order, those that only read user input first.

        An error in that input is then reported before any training.
        """
        first: dict[str, PlannedStage] = {}
        for name, planned in self.stages.items():
            if planned.size == "single" and first.keys() >= {*planned.needs}:
                first[name] = planned
        return [*(first | self.stages).values()]

    def compute_file_checksum(self, path: Path) -> str:
        """Return the checksum of a file or model directory, cached while `stat` is unchanged."""
        stats = [file.stat() for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
        signature = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
        if path not in self.files or self.files[path].stat_signature != signature:
            checksum = compute_network_checksum(path) if path.is_dir() else compute_checksum(path)
            if path in self._planned_files and self._planned_files[path].checksum != checksum:
                message = f"has changed since {self.run_directory / PLAN_FILE} was written"
                raise InputError(f"{message}; run the command that planned it again", path)
            self.files[path] = FileIdentity(signature, checksum)
        return self.files[path].checksum

    def get_external_files(self) -> dict[Path, FileIdentity]:
        return {path: file for path, file in self.files.items() if not self.get_producer(path)}

    def resolve_encoder(self, recipe: Recipe, data_directory: Path | None) -> EncoderReference:
        """Return the location and checksum of `model.encoder`.

        If its files are no longer available, the checksum is the one that the run recorded.
        """
        name, source = recipe.model.encoder, find_encoder(recipe.model.encoder, data_directory)
        if name not in self.encoder_checksums:
            record = RunDirectory(self.run_directory).read_record()
            checksum = compute_encoder_checksum(source) or record.encoders.get(name)
            if not (checksum or self._offline):
                # The stages of an existing run that need the encoder may all be finished.
                with suppress(InputError) if record.stages else nullcontext():
                    checksum = compute_encoder_checksum(source, download=True)
            if checksum:
                self.encoder_checksums[name] = checksum
        return EncoderReference(source=source, checksum=self.encoder_checksums.get(name))

    def list_unfinished_stages(self) -> list[PlannedStage]:
        return [planned for planned in self.get_ordered_stages() if not self.is_done(planned)]

    def is_done(self, planned: PlannedStage) -> bool:
        return self.get_results(planned) is not None

    def find_reusable_stages(self) -> dict[str, Path]:
        """Return, by name, another run's directory for each unfinished stage that it has done."""
        return {}

    def reuse_stage(self, planned: PlannedStage) -> None:  # noqa: B027
        """Finish `planned` with the outputs of another run, if this kind of graph finds one."""

    def _identify_planned_path(self, path: Path) -> str:
        """Return the checksum of an external input, or the key hash of the path's producer."""
        if name := self.get_producer(path):
            producer = self.stages[name]
            return str(producer.key_hash / path.relative_to(producer.directory))
        return self.compute_file_checksum(path)

    def _register_stage(self, planned: PlannedStage) -> None:
        self.stages[planned.name] = planned
        self._producers |= dict.fromkeys(self._get_owned_paths(planned), planned.name)

    @abstractmethod
    def identify_path(self, path: Path) -> str | None:
        """Return what stands for the contents of `path` in a recorded stage key."""

    @abstractmethod
    def prepare_run(self) -> None:
        """Check and update the stored stages. The caller holds the run lock."""

    @abstractmethod
    def was_started(self, planned: PlannedStage) -> bool: ...

    @abstractmethod
    def get_results(self, planned: PlannedStage) -> Json | None:
        """Return the recorded results if the stage is finished for its current key, else None."""

    @abstractmethod
    def get_lock_path(self, planned: PlannedStage) -> Path:
        """Return the lock file that a job holds while it runs the stage."""

    @abstractmethod
    def open_stage(self, planned: PlannedStage) -> AbstractContextManager[Json]:
        """Prepare the stage's directory, and yield a dict to record as its results on success."""

    @abstractmethod
    def _locate_stage(
        self, stage: Stage, label: str, key_hash: str, directory: Path
    ) -> tuple[str, Path]:
        """Return the name and the output directory of `stage`."""

    @abstractmethod
    def _get_owned_paths(self, planned: PlannedStage) -> list[Path]:
        """Return the files and directories that only this stage writes."""


def read_stage_plan[P: StagePlan](run_directory: Path, schema: type[P]) -> P:
    path = run_directory / PLAN_FILE
    if not path.is_file():
        message = f"is not the run directory of `experiment` or `augment`: it has no {PLAN_FILE}"
        raise InputError(message, run_directory)
    return read_versioned_json(path, schema, "experiment", PLAN_FORMAT_VERSION)


def select_settings(recipe: Recipe, *keys: str) -> Json:
    """Return the resolved values of `keys`, each a table or `table.key`, as nested dicts."""
    include: dict[str, Any] = {}
    for table, _, key in (key.partition(".") for key in keys):
        include[table] = include.get(table, set()) | {key} if key else True
    return recipe.model_dump(mode="json", include=include)


def _replace_paths(value: Any, replace: Callable[[Path], object]) -> Any:
    match value:
        case Path():
            return replace(value)
        case dict():
            return {key: _replace_paths(item, replace) for key, item in value.items()}
        case list() | tuple():
            return [_replace_paths(item, replace) for item in value]
    return value
