"""Running a stage graph: in this process, on local ranks, or as SLURM job arrays."""

import gc
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from udgraft.distributed.launch import choose_local_rank_count, run_on_ranks
from udgraft.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from udgraft.errors import InputError
from udgraft.io.files import remove_path, remove_temporary_files, write_json
from udgraft.io.locking import hold_lease, is_lease_active
from udgraft.io.logging import format_duration, logger
from udgraft.runs.recipe import Recipe
from udgraft.runs.records import CHECKPOINT_DIRECTORY, Json, RunDirectory
from udgraft.workflows.graph import (
    PLAN_FILE,
    PlannedStage,
    ResourceClass,
    StageContext,
    StageGraph,
    StagePlan,
    StageState,
)


class StageRunner:
    """Runs stages on all ranks of `process_group`. Only rank zero reads and writes records."""

    def __init__(self, graph: StageGraph, process_group: ProcessGroup = SINGLE_PROCESS):
        self._graph, self._process_group = graph, process_group
        self._cache: dict[object, Any] = {}

    @contextmanager
    def open_run(self, command: str, recipe: Recipe, plan: StagePlan | None) -> Iterator[None]:
        """Check the unfinished stages, lock the run directory, and store `recipe` and `plan`."""
        graph, run = self._graph, RunDirectory(self._graph.run_directory)

        def prepare_run() -> None:
            for planned in graph.list_unfinished_stages():
                planned.load_stage().check_inputs()
            stack.enter_context(run.acquire_lock(command, recipe))
            graph.prepare_run()
            if plan:
                paths = {"working_directory": Path.cwd(), "run_directory": run.path}
                contents = plan.model_copy(update=paths).model_dump(mode="json")
                with run.replace_outputs("plan", [run.path / PLAN_FILE]):
                    write_json(run.path / PLAN_FILE, contents)
            run.record_recipe(recipe, graph.encoder_checksums)

        with ExitStack() as stack:
            self._process_group.run_on_rank_zero(prepare_run)
            yield

    def run_stages(self, stages: Sequence[PlannedStage], local_rank_count: int | None = 1) -> None:
        """Run the unfinished `stages` in order.

        Without a launcher, stages of the class "node" run on `local_rank_count` new ranks; None
        means one rank for each GPU or core.
        """
        for resource_class, consecutive in groupby(stages, lambda planned: planned.size):
            group, rank_count = [*consecutive], 1
            if resource_class == "node" and self._process_group.size == 1:
                is_done = local_rank_count == 1 or all(map(self._graph.is_done, group))
                rank_count = 1 if is_done else local_rank_count or _choose_rank_count()
            if rank_count > 1:
                self._run_on_local_ranks(group, rank_count)
            else:
                for planned in group:
                    self.run_stage(planned)
            self._cache.clear()

    def run_planned_stage(self, name: str) -> None:
        """Run the stage `name` of a stored plan, as an element of a job array does."""
        graph = self._graph

        def get_runnable_stage() -> PlannedStage:
            if not (planned := graph.stages.get(name)) or not planned.kind:
                message = f"{PLAN_FILE} has no definition of the stage {name}; submit the run again"
                raise InputError(message, graph.run_directory)
            for dependency in planned.needs:
                if not graph.is_done(graph.stages[dependency]):
                    message = f"the stage {name} needs the stage {dependency}, which is not done"
                    raise InputError(message, graph.run_directory)
            planned.load_stage().get_key(graph.identify_path)  # It rejects a changed input.
            return planned

        self.run_stage(self._process_group.run_on_rank_zero(get_runnable_stage))

    def run_stage(self, planned: PlannedStage) -> None:
        """Run one stage and record its results, unless it is done."""
        graph, process_group = self._graph, self._process_group
        checkpoints = planned.directory / CHECKPOINT_DIRECTORY
        results: Json = {}

        def start_stage() -> bool:
            nonlocal results
            graph.reuse_stage(planned)  # Another run may have finished it since this one began.
            if graph.is_done(planned):
                return False
            lock_path = graph.get_lock_path(planned)
            if lock_path != RunDirectory(graph.run_directory).lock_path:  # `open_run` holds that.
                lock_path.parent.mkdir(parents=True, exist_ok=True)
                conflict = InputError(f"another job is running {planned.name}", planned.directory)
                stack.enter_context(hold_lease(lock_path, conflict))
            if graph.is_done(planned):  # The previous lock holder may have finished it.
                return False
            remove_temporary_files(checkpoints)
            results = stack.enter_context(graph.open_stage(planned))
            return True

        with ExitStack() as stack:
            if not process_group.run_on_rank_zero(start_stage):
                logger.info("Already done: %s.", planned.record_name or planned.name)
                return
            position = [each.name for each in graph.get_ordered_stages()].index(planned.name) + 1
            logger.info("Stage %d of %d: %s", position, len(graph.stages), planned.name)
            start_time, stage = time.monotonic(), planned.load_stage()
            if planned.size == "single":
                context = StageContext(planned.directory, SINGLE_PROCESS, self._cache)
                results |= process_group.run_on_rank_zero(lambda: stage.run(context) or {})
            else:
                context = StageContext(planned.directory, process_group, self._cache)
                results |= stage.run(context) or {}
            seconds = round(time.monotonic() - start_time, 1)
            results |= {"seconds": seconds, "ranks": process_group.size}
            process_group.run_on_rank_zero(stack.close)
        if planned.size == "train":
            process_group.run_on_rank_zero(lambda: remove_path(checkpoints))
        logger.info("Done in %s.", format_duration(seconds))

    def _run_on_local_ranks(self, stages: list[PlannedStage], rank_count: int) -> None:
        logger.info("Generating trees on %d ranks.", rank_count)
        gc.collect()  # The teacher's training state would otherwise stay allocated.
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        arguments = ["stage", "--local", "--", str(self._graph.run_directory)]
        run_on_ranks(rank_count, "udgraft", [*arguments, *(planned.name for planned in stages)])


def get_stage_state(graph: StageGraph, planned: PlannedStage) -> StageState:
    if graph.is_done(planned):
        return "done"
    lock_path = graph.get_lock_path(planned)
    if is_lease_active(lock_path):
        return "running"
    return "stopped" if lock_path.exists() or graph.was_started(planned) else "waiting"


def group_into_job_arrays(stages: list[PlannedStage]) -> list[tuple[list[PlannedStage], list[int]]]:
    """Group `stages` by depth and resource class.

    Return each group with the indices of the earlier groups that it depends on.
    """
    depths: dict[str, int] = {}
    groups: dict[tuple[int, ResourceClass], list[PlannedStage]] = {}
    for stage in stages:
        depths[stage.name] = 1 + max((depths.get(name, 0) for name in stage.needs), default=0)
        groups.setdefault((depths[stage.name], stage.size), []).append(stage)
    arrays = [groups[key] for key in sorted(groups)]
    indices = {stage.name: index for index, array in enumerate(arrays) for stage in array}
    return [
        (array, sorted({indices[name] for s in array for name in s.needs if name in indices}))
        for array in arrays
    ]


def _choose_rank_count() -> int:
    import torch

    max_rank_count = choose_local_rank_count()
    return min(torch.cuda.device_count() or max_rank_count, max_rank_count)
