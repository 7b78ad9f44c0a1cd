"""A run's metrics, as JSON Lines and optionally as TensorBoard events."""

import json
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from udgraft.errors import InputError
from udgraft.io.files import path_exists, read_lines

METRICS_FILE = "metrics.jsonl"


def format_curve_key(test_set: str, metric: str) -> str:
    return f"test/{test_set}/{metric}"


def read_metrics(run_directory: Path) -> list[dict[str, float]]:
    """Return the records in `run_directory`, except an incomplete last line."""
    path = run_directory / METRICS_FILE
    lines = read_lines(path) if path_exists(path) else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def check_tensorboard(is_enabled: bool) -> None:
    if is_enabled and not find_spec("tensorboard"):
        raise InputError("machine.tensorboard needs TensorBoard: `pip install tensorboard`")


class MetricsLog:
    def __init__(self, run_directory: Path, use_tensorboard: bool):
        self._path, self._use_tensorboard = run_directory / METRICS_FILE, use_tensorboard
        self._first_step = 0

    def append_record(self, step: int, values: dict[str, float]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step} | values) + "\n")
        if self._use_tensorboard:
            for name, value in values.items():
                self._event_writer.add_scalar(name, value, step)
            self._event_writer.flush()

    def get_size(self) -> int:
        return self._path.stat().st_size if path_exists(self._path) else 0

    def truncate_log(self, byte_count: int, step: int) -> None:
        """Discard the records after a checkpoint at `step`, when the log had `byte_count` bytes."""
        self._first_step = step + 1
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.truncate(min(byte_count, self.get_size()))

    @cached_property
    def _event_writer(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(self._path.with_name("tensorboard"), purge_step=self._first_step)
