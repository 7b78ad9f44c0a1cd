"""The floating-point precision of the large matrix products."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from udgraft.runs.defaults import Precision

# oneDNN compiles and caches a kernel for each new length, which costs time and fragments the heap.
LENGTH_MULTIPLE = 16


def select_precision(device: torch.device, precision: Precision) -> torch.dtype:
    """Return the dtype for `precision`. `auto` is bf16 if supported, else GPU fp16 or CPU fp32."""
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    elif precision == "auto" and torch.cpu._is_avx512_bf16_supported():
        precision = "bf16"
    return {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)


def create_autocast_context(precision: torch.dtype, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, precision, enabled=precision != torch.float32)


def apply_with_row_padding(
    function: Callable[..., Tensor], precision: torch.dtype, *inputs: Tensor
) -> Tensor:
    """Apply a row-wise `function` to (rows, features) `inputs` in `precision`, and return fp32."""
    row_count = len(inputs[0])
    padding = (0, 0, 0, -row_count % LENGTH_MULTIPLE)
    with create_autocast_context(precision, inputs[0].device):
        return function(*(functional.pad(tensor, padding) for tensor in inputs))[:row_count].float()
