"""Checkpoints: weights, optimizer moments and JSON state in one atomically replaced file."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from udgraft.errors import InputError
from udgraft.io.files import write_atomically
from udgraft.io.versioning import read_safetensors_header

FORMAT_VERSION = 1
_WEIGHTS_PREFIX = "weights"


def save_checkpoint(
    path: Path,
    parameters: dict[str, nn.Parameter],
    optimizer: torch.optim.Optimizer | None,
    state: dict[str, Any],
) -> None:
    tensors = {f"{_WEIGHTS_PREFIX}/{name}": value.detach() for name, value in parameters.items()}
    for name, parameter in parameters.items():
        moments = optimizer.state.get(parameter, {}) if optimizer else {}
        tensors |= {f"{prefix}/{name}": moment for prefix, moment in moments.items()}
    for stale_path in path.parent.glob(".tmp*"):  # Left by safetensors if a job was killed.
        stale_path.unlink()
    metadata = {"state": json.dumps({"format": FORMAT_VERSION} | state)}
    with write_atomically(path) as temporary_path:
        try:
            save_file(tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise InputError(f"the checkpoint cannot be written: {error}", path) from error


def read_checkpoint_state(path: Path) -> dict[str, Any]:
    """Return the `state` saved in `path`. Raise `InputError` if it is corrupt or too new."""
    hint = "; delete it to train from the start"
    state = read_safetensors_header(path, "state", "checkpoint", FORMAT_VERSION, hint=hint)
    del state["format"]
    return state


@torch.no_grad()
def load_checkpoint(
    path: Path, parameters: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer | None
) -> dict[str, Any]:
    """Restore `parameters` and `optimizer` from `path`, and return the state saved with them."""
    state = read_checkpoint_state(path)
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118 (`file` is not iterable)
            prefix, name = key.split("/", 1)
            parameter = parameters[name]
            if prefix == _WEIGHTS_PREFIX:
                parameter.copy_(file.get_tensor(key))
            elif optimizer:
                moment = file.get_tensor(key).to(parameter.device, copy=True)
                optimizer.state[parameter][prefix] = moment
    return state
