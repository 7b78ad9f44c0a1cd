"""Conversion of pickled PyTorch checkpoints to safetensors."""

import shutil
import zipfile
from pathlib import Path

from udgraft.errors import InputError, format_user_error
from udgraft.io.files import write_json


def convert_pickled_weights(directory: Path) -> None:
    """Replace `pytorch_model*.bin` and their shard index in `directory` with safetensors files.

    The restricted unpickler builds only tensors and containers, so the files cannot run code.
    """
    import torch
    from safetensors.torch import save_file

    weight_map: dict[str, str] = {}
    for path in sorted(directory.glob("pytorch_model*.bin")):
        if not zipfile.is_zipfile(path):
            message = f"{path.name} is corrupt or predates PyTorch 1.6, and cannot be loaded safely"
            raise InputError(f"{message}; use a copy of the model in safetensors", directory)
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            # safetensors rejects tensors that share storage, as tied embeddings do.
            tensors = {
                name: tensor.detach().clone(memory_format=torch.contiguous_format)
                for name, tensor in state.items()
            }
        except Exception as error:  # Unpickling can raise any exception type.
            if isinstance(error, MemoryError | RuntimeError) and format_user_error(error):
                raise
            message = f"{path.name} is corrupt or contains objects other than tensors"
            raise InputError(f"{message} ({type(error).__name__})", directory) from error
        output = path.with_name(path.name.removeprefix("pytorch_")).with_suffix(".safetensors")
        save_file(tensors, output, {"format": "pt"})
        shutil.copymode(path, output)  # safetensors creates files with mode 0600.
        weight_map |= dict.fromkeys(tensors, output.name)
        path.unlink()
    if (index_path := directory / "pytorch_model.bin.index.json").exists():
        index = {"metadata": {}, "weight_map": weight_map}
        write_json(directory / "model.safetensors.index.json", index)
        index_path.unlink()
