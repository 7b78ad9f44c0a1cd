"""Encoder weights as one file for each layer, so that models can share their frozen layers."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from udgraft.io.files import write_json

_LAYER_INDEX = re.compile(r"\blayer\.(\d+)\.")


def save_layer_shards(
    weights: Mapping[str, Tensor], directory: Path, initial_directory: Path | None
) -> None:
    """Write `weights` as a sharded transformers checkpoint into the existing `directory`.

    A shard that equals the one in `initial_directory` becomes a hard link to it.
    """
    shards: dict[str, dict[str, Tensor]] = {}
    for key, tensor in weights.items():
        match = _LAYER_INDEX.search(key)
        name = f"model-layer-{match[1]}" if match else "model-embeddings"
        shards.setdefault(f"{name}.safetensors", {})[key] = tensor.cpu().contiguous()
    index_path = directory / "model.safetensors.index.json"
    weight_map = {key: name for name, shard in shards.items() for key in shard}
    write_json(index_path, {"metadata": {}, "weight_map": weight_map})
    for name, shard in shards.items():
        with suppress(OSError):  # The file may be missing, or on another file system.
            if initial_directory and _can_link(initial_directory / name, shard, index_path):
                (directory / name).hardlink_to((initial_directory / name).resolve())
                continue
        save_file(shard, directory / name, {"format": "pt"})


def _can_link(path: Path, shard: Mapping[str, Tensor], new_path: Path) -> bool:
    """Return whether `path` has the tensors of `shard`, and the owner and mode of `new_path`."""
    status = path.stat()
    if (status.st_uid, status.st_mode) != (os.getuid(), new_path.stat().st_mode):
        return False
    with safe_open(path, "pt") as file:
        return {*file.keys()} == shard.keys() and all(
            torch.equal(file.get_tensor(key), tensor) for key, tensor in shard.items()
        )
