"""The training loop, which can stop after any step and resume with identical results."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from udgraft.distributed.process_group import ProcessGroup
from udgraft.distributed.signals import STOPPED_EXIT_CODE, exit_on_stall, handle_stop_signals
from udgraft.errors import InputError
from udgraft.io.files import path_exists
from udgraft.io.logging import logger, track_progress
from udgraft.parser.batching import split_into_batches
from udgraft.parser.collation import move_batch, pin_batch
from udgraft.parser.encoder import Encoder
from udgraft.parser.int8_product import has_avx2_only
from udgraft.runs.recipe import Recipe, TrainingSettings
from udgraft.runs.records import CHECKPOINT_DIRECTORY
from udgraft.training.backends import Allreduce
from udgraft.training.checkpoint import load_checkpoint, read_checkpoint_state, save_checkpoint
from udgraft.training.int16 import convert_linears_to_int16
from udgraft.training.metrics import MetricsLog
from udgraft.training.optimizer import DistributedOptimizer

LOG_INTERVAL_STEPS = 20
PREFETCH_STEPS = 2
UDIFY_RATE_MULTIPLIER = 5

Indices = NDArray[np.intp]


class ParameterGroup(NamedTuple):
    """Parameters that share a peak `learning_rate`."""

    name: str  # The metrics record its current learning rate as NAME_rate.
    parameters: list[nn.Parameter]
    learning_rate: float
    is_encoder: bool = False  # If true, it is frozen for `training.frozen_epochs`.


class Task[Batch](ABC):
    """What a `Trainer` optimizes. `settings` gives the epochs, the schedule and the selection."""

    description: str
    model: nn.Module
    encoder: Encoder
    settings: TrainingSettings
    parameter_groups: list[ParameterGroup]
    lengths: NDArray[np.integer]  # each sentence's subword count
    uses_dropout = True
    curve_point_count = 0
    # If a list, it receives every step's loss, and is stored in checkpoints.
    loss_history: list[float] | None = None

    @abstractmethod
    def plan_epoch(self, epoch: int) -> list[Indices]:
        """Return the sentence indices of each global batch of `epoch`."""

    @abstractmethod
    def get_token_ids(self, indices: Indices) -> NDArray[np.int32]:
        """Return the subword IDs of the concatenated sentences at `indices`."""

    @abstractmethod
    def collate_micro_batches(self, indices: Indices, subsets: list[Indices]) -> list[Batch]:
        """Return a host batch for each of the `subsets` of the global batch `indices`.

        This runs in the prefetch thread, so it must not use torch's random generator.
        """

    @abstractmethod
    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the term that `batch` contributes to the mean loss of its global batch."""

    @abstractmethod
    def evaluate_model(self, description: str) -> dict[str, float]:
        """Log the current metrics under `description`, and return them. All ranks call this."""

    def measure_curves(self) -> dict[str, float]:
        """Return the metrics for one of the `curve_point_count` learning-curve points."""
        return {}


class StepBatch[Batch](NamedTuple):
    """One rank's input for one optimizer step."""

    micro_batches: list[Batch]
    embedding_rows: Tensor | None  # the token IDs on all ranks, if their gradients are reduced


@dataclass
class TrainingState:
    """The progress of a run. The field names are keys in stored checkpoints."""

    epoch: int = 0
    batch: int = 0
    step: int = 0
    recent_losses: list[float] = field(default_factory=list)
    dev: dict[str, float] = field(default_factory=dict)


class _PendingStep(NamedTuple):
    step: int
    epoch: float
    learning_rates: list[float]
    loss_and_scale: Tensor  # (2,) on the device


def compute_rate_factors(
    settings: TrainingSettings, epoch: float, steps_per_epoch: int
) -> tuple[float, float]:
    """Return the learning-rate multipliers of the heads and the encoder at a fractional `epoch`."""
    if epoch < settings.frozen_epochs:
        return 1.0, 0.0
    step = (epoch - settings.frozen_epochs) * steps_per_epoch + 1
    warmup_steps = max(settings.warmup_epochs * steps_per_epoch, 1)
    if settings.schedule == "udify":
        factor = UDIFY_RATE_MULTIPLIER * min(step**-0.5, step * warmup_steps**-1.5)
        return factor, factor
    decay = (settings.epochs - epoch) / (settings.epochs - settings.frozen_epochs)
    factor = min(step / warmup_steps, 1) * decay
    # The heads need no warm-up if they were trained while the encoder was frozen.
    return decay if settings.frozen_epochs else factor, factor


class Trainer[Batch]:
    """Trains a `Task` on all ranks, and writes checkpoints and metrics to `run_directory`.

    A step does not wait for the device. Losses are read every `LOG_INTERVAL_STEPS` steps, and
    before each evaluation or checkpoint. Ranks on GPUs also vote on stopping at that interval.
    """

    def __init__(
        self,
        task: Task[Batch],
        recipe: Recipe,
        run_directory: Path,
        process_group: ProcessGroup,
        allreduce: Allreduce | None,
    ):
        self._task, self._recipe, self._process_group = task, recipe, process_group
        self._device = task.encoder.transformer.device
        self._metrics = MetricsLog(run_directory, recipe.machine.tensorboard)
        self._latest_path = run_directory / CHECKPOINT_DIRECTORY / "latest.safetensors"
        self._best_path = self._latest_path.with_name("best.safetensors")
        if recipe.machine.precision == "auto" and self._device.type == "cpu" and has_avx2_only():
            convert_linears_to_int16(task.model)
        groups = [group.parameters for group in task.parameter_groups]
        self.optimizer = DistributedOptimizer(
            task.model, groups, task.encoder, task.settings.weight_decay, allreduce
        )
        self._state = TrainingState()
        self._pending_steps: list[_PendingStep] = []
        self._checkpoint_time = 0.0
        # A vote blocks every host. On CPUs so does each step, and a step takes seconds.
        has_many_gpus = self._device.type == "cuda" and process_group.size > 1
        self._vote_interval = LOG_INTERVAL_STEPS if has_many_gpus else 1
        task.model.train(task.uses_dropout)

    def train_model(self, measure_initial_curves: bool = False) -> dict[str, Any]:
        """Train to the end, load the selected weights, and return `epoch`, `dev` and `steps`."""
        self._restore_checkpoint()
        state, task = self._state, self._task
        with handle_stop_signals() as stop_event:
            self._process_group.all_gather(None)  # Every rank must have its signal handlers first.
            self._checkpoint_time = time.monotonic()
            if measure_initial_curves and task.curve_point_count and not state.step:
                self._write_metrics(0, {"epoch": 0} | task.measure_curves())
            for epoch in range(first_epoch := state.epoch, task.settings.epochs):
                batches = task.plan_epoch(epoch)
                if epoch == first_epoch:
                    verb, step = "Resuming" if state.step else "Starting", state.step + 1
                    logger.info("%s at step %d; an epoch has %d steps.", verb, step, len(batches))
                self._train_epoch(batches, stop_event)
                self._finish_epoch()
        results = {"epoch": state.epoch, "dev": state.dev}
        if self._process_group.run_on_rank_zero(lambda: path_exists(self._best_path)):
            results = load_checkpoint(self._best_path, self.optimizer.parameters, None)
        return results | {"steps": state.step}

    def prefetch_batches(self, batches: Iterable[Indices]) -> closing[Generator[StepBatch[Batch]]]:
        """Return a context manager for an iterator over the `StepBatch` of each of `batches`."""
        return closing(_map_in_background(self._collate_step, batches))

    def run_step(self, batch: StepBatch[Batch], step: int, rates: Sequence[float]) -> Tensor:
        """Update the weights with the groups' learning `rates`; return the loss and its scale."""
        task = self._task
        if task.model.training != task.uses_dropout:  # An evaluation has changed the mode.
            task.model.train(task.uses_dropout)
        for group, rate in zip(task.parameter_groups, rates, strict=True):
            if group.is_encoder and any(
                p.requires_grad != (rate > 0) for p in group.parameters[:1]
            ):
                for parameter in group.parameters:
                    parameter.requires_grad_(rate > 0)
        # With a seed for each step, a checkpoint needs no generator state.
        seeds = np.random.SeedSequence([self._recipe.seed, step, self._process_group.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        micro_batches, embedding_rows = move_batch(batch, self._device)
        return self.optimizer.update_weights(
            task.compute_loss, micro_batches, embedding_rows, rates
        )

    def _collate_step(self, indices: Indices) -> StepBatch[Batch]:
        lengths, reducer, embedding_rows = self._task.lengths[indices], self.optimizer.reducer, None
        shard = self._process_group.get_shard_indices(lengths)
        subsets = split_into_batches(shard, lengths, self._recipe.machine.pass_subwords)
        micro_batches = self._task.collate_micro_batches(indices, [indices[s] for s in subsets])
        if reducer.reduces_embeddings:
            embedding_rows = reducer.collate_embedding_rows(self._task.get_token_ids(indices))
        return pin_batch(StepBatch(micro_batches, embedding_rows), self._device)

    def _train_epoch(self, batches: list[Indices], stop_event: Event) -> None:
        state, task, batch_count = self._state, self._task, len(batches)
        description = f"{task.description}, epoch {state.epoch + 1} of {task.settings.epochs}"
        with (
            track_progress(description, batch_count, state.batch) as advance_progress,
            self.prefetch_batches(batches[state.batch :]) as step_batches,
        ):
            for batch in step_batches:
                epoch = state.epoch + state.batch / batch_count
                factors = compute_rate_factors(task.settings, epoch, batch_count)
                rates = [factors[g.is_encoder] * g.learning_rate for g in task.parameter_groups]
                with exit_on_stall():
                    loss_and_scale = self.run_step(batch, state.step, rates)
                    should_stop, should_save = self._vote_on_checkpoint(stop_event)
                state.batch, state.step = state.batch + 1, state.step + 1
                self._pending_steps.append(_PendingStep(state.step, epoch, rates, loss_and_scale))
                if len(self._pending_steps) == LOG_INTERVAL_STEPS:
                    self._flush_losses()
                self._record_curves_if_due(batch_count)
                if should_stop or should_save:
                    self._save_checkpoint()
                if should_stop:
                    logger.info("Stopped after step %d. The same command resumes.", state.step)
                    raise SystemExit(STOPPED_EXIT_CODE)
                advance_progress(1)

    def _vote_on_checkpoint(self, stop_event: Event) -> tuple[bool, bool]:
        """Return whether any rank has a stop request, and whether any rank's checkpoint is due."""
        if (self._state.step + 1) % self._vote_interval:
            return False, False
        elapsed_minutes = (time.monotonic() - self._checkpoint_time) / 60
        is_due = elapsed_minutes >= self._recipe.machine.checkpoint_minutes
        votes = np.array([stop_event.is_set(), is_due], np.float64)
        self._process_group.all_reduce(votes)
        return bool(votes[0]), bool(votes[1])

    def _flush_losses(self) -> None:
        """Read the pending losses from the device, sum them over ranks, check and record them."""
        pending_steps, self._pending_steps = self._pending_steps, []
        if not pending_steps:
            return
        with exit_on_stall():
            values = torch.stack([pending.loss_and_scale for pending in pending_steps]).cpu()
            losses, scales = values.numpy().T.astype(np.float64, order="C")
            self._process_group.all_reduce(losses)
        recent_losses = self._state.recent_losses
        rate_keys = [f"{group.name}_rate" for group in self._task.parameter_groups]
        for pending, loss, scale in zip(pending_steps, losses.tolist(), scales, strict=True):
            self._check_divergence(pending.step, loss, scale)
            if self._task.loss_history is not None:
                self._task.loss_history.append(loss)
            if math.isfinite(loss):
                recent_losses.append(loss)
            if len(recent_losses) == LOG_INTERVAL_STEPS:
                record = {"epoch": pending.epoch, "loss": sum(recent_losses) / LOG_INTERVAL_STEPS}
                rates = dict(zip(rate_keys, pending.learning_rates, strict=True))
                self._write_metrics(pending.step, record | rates)
                recent_losses.clear()

    def _check_divergence(self, step: int, loss: float, loss_scale: float) -> None:
        if loss_scale < 1:  # Each overflowing step halves it.
            message = f"fp16 gradients keep overflowing at step {step}"
            raise InputError(f"{message}; resume with --set machine.precision=fp32")
        if not (math.isfinite(loss) or self.optimizer.scaler.is_enabled()):
            groups = self._task.parameter_groups
            rates = ", ".join(f"{group.name}_rate={group.learning_rate:g}" for group in groups)
            message = f"non-finite loss ({loss}) at step {step}"
            raise InputError(f"{message}; lower the learning rates ({rates})")

    def _record_curves_if_due(self, batch_count: int) -> None:
        """Record a learning-curve point if the last step has reached one of the even intervals."""
        state, point_count = self._state, self._task.curve_point_count
        completed = state.epoch * batch_count + state.batch
        total = self._task.settings.epochs * batch_count
        if point_count * completed // total > point_count * (completed - 1) // total:
            self._flush_losses()
            record = {"epoch": completed / batch_count} | self._task.measure_curves()
            self._write_metrics(state.step, record)

    def _finish_epoch(self) -> None:
        self._flush_losses()
        state = self._state
        state.epoch, state.batch = state.epoch + 1, 0
        state.dev = self._task.evaluate_model(f"Epoch {state.epoch}")
        if state.dev:
            self._write_metrics(state.step, {"epoch": state.epoch} | state.dev)
            if self._task.settings.keep == "best":
                self._process_group.run_on_rank_zero(self._save_if_best)

    def _save_if_best(self) -> None:
        path, state = self._best_path, self._state
        best_score = sum(read_checkpoint_state(path)["dev"].values()) if path_exists(path) else -1
        if sum(state.dev.values()) > best_score:
            results = {"epoch": state.epoch, "dev": state.dev}
            save_checkpoint(path, self.optimizer.parameters, None, results)

    def _write_metrics(self, step: int, values: dict[str, Any]) -> None:
        if self._process_group.is_rank_zero:
            self._metrics.append_record(step, values)

    def _save_checkpoint(self) -> None:
        self._flush_losses()
        state = {"position": asdict(self._state), "metrics_bytes": self._metrics.get_size()}
        if self._task.loss_history is not None:
            state["losses"] = self._task.loss_history
        save_state = partial(self.optimizer.save_state, self._latest_path, state)
        self._process_group.run_on_rank_zero(save_state)
        self._checkpoint_time = time.monotonic()

    def _restore_checkpoint(self) -> None:
        stored: dict[str, Any] = {}
        if self._process_group.run_on_rank_zero(lambda: path_exists(self._latest_path)):
            stored = self.optimizer.load_state(self._latest_path)
            self._task.loss_history = stored.get("losses")
            # An adaptation checkpoint of format 1 may have `losses` only.
            step = len(stored.get("losses", ()))
            self._state = TrainingState(**stored.get("position", {"batch": step, "step": step}))
        truncate_log = partial(self._metrics.truncate_log, stored.get("metrics_bytes", 0))
        self._process_group.run_on_rank_zero(lambda: truncate_log(self._state.step))


def _map_in_background[T, R](function: Callable[[T], R], items: Iterable[T]) -> Generator[R]:
    """Yield `function` of each of the `items` in order, computed ahead in one thread."""
    futures: deque[Future[R]] = deque()
    with ThreadPoolExecutor(1, "prefetch") as executor:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > PREFETCH_STEPS:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
