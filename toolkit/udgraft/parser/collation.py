"""Collation of token windows into a transformer's input, and transfer of batches to a device.

A batch is a nested `NamedTuple` of host tensors. Its windows are packed end to end if the
architecture allows it, and are otherwise padded. Packed windows are padded only for attention, and
only on a device without FlashAttention.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from udgraft.parser.precision import LENGTH_MULTIPLE

# These architectures mix tokens only in attention, and accept explicit position IDs.
PACKABLE_MODEL_TYPES = {"bert", "camembert", "roberta", "xlm-roberta"}
_PACKED_ATTENTION = "udgraft_packed"
# Whether FlashAttention has reproduced the padded attention, by device, dtype and head size.
_flash_attention_support: dict[tuple[torch.device, torch.dtype, int], bool] = {}


class WindowBatch(NamedTuple):
    """A transformer's input: `input_ids` and the keyword arguments in `options`."""

    input_ids: Tensor  # (1, tokens and alignment padding) if packed, else (windows, max length)
    options: dict[str, Any]
    offsets: NDArray[np.int64]  # (windows,) into the flattened output; stays on the host
    lengths: NDArray[np.int64] | None = None  # (windows,) if they are packed


class _PackedLayout(NamedTuple):
    packed_indices: Tensor  # (windows * max length,) the token in each cell; arbitrary for padding
    padded_indices: Tensor  # (tokens,) the inverse mapping
    attention_mask: Tensor  # (windows, max length)
    # (windows + 1,) int32 offsets. Any alignment padding is one more window.
    boundaries: Tensor


def move_batch[Batch](batch: Batch, device: torch.device) -> Batch:
    """Return `batch` with its tensors on `device`. Copies from pinned memory are asynchronous."""
    if device.type == "cpu":
        return batch
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)


def pin_batch[Batch](batch: Batch, device: torch.device) -> Batch:
    """Return `batch` in page-locked memory if `device` is a GPU, else unchanged."""
    if device.type != "cuda":
        return batch
    with torch.cuda.device(device):  # A new thread would otherwise create a context on GPU 0.
        return map_tensors(Tensor.pin_memory, batch)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return `value` with `function` applied to each tensor in its named tuples, lists or dicts."""
    match value:
        case Tensor():
            return function(value)
        case dict():
            return {key: map_tensors(function, item) for key, item in value.items()}
        case list():
            return [map_tensors(function, item) for item in value]
        case tuple() if hasattr(value, "_fields"):
            return type(value)(*(map_tensors(function, item) for item in value))
    return value


def enable_packing(transformer: Any) -> None:
    if transformer.config.model_type in PACKABLE_MODEL_TYPES:
        transformers.AttentionInterface.register(_PACKED_ATTENTION, _compute_packed_attention)
        transformer.set_attn_implementation(_PACKED_ATTENTION)


def get_first_position_id(transformer: Any) -> int:
    """Return the first token's position ID, which in RoBERTa follows the padding index."""
    padding_index = getattr(getattr(transformer, "embeddings", None), "padding_idx", None)
    return 0 if padding_index is None else padding_index + 1


def collate_windows(
    windows: Sequence[NDArray[np.integer]], transformer: Any, pad_token_id: int
) -> WindowBatch:
    """Return `transformer`'s input for `windows`, which already contain their special tokens."""
    lengths, token_ids = np.array([*map(len, windows)]), np.concatenate(windows, dtype=np.int64)
    max_length = lengths.max()
    mask = np.arange(max_length) < lengths[:, None]
    padded_indices, packed_indices = np.flatnonzero(mask), mask.cumsum() - 1
    options: dict[str, Any]
    if transformer.config._attn_implementation == _PACKED_ATTENTION:
        padding = (0, -len(token_ids) % LENGTH_MULTIPLE)
        input_ids = np.pad(token_ids, padding, constant_values=pad_token_id)[None]
        padded_indices = np.pad(padded_indices, padding)
        position_ids = padded_indices[None] % max_length + get_first_position_id(transformer)
        offsets = lengths.cumsum() - lengths
        boundaries = np.union1d(offsets, [len(token_ids), input_ids.size]).astype(np.int32)
        arrays = packed_indices, padded_indices, mask, boundaries
        layout = _PackedLayout(*map(torch.from_numpy, arrays))
        options = {"position_ids": torch.from_numpy(position_ids), "layout": layout}
        return WindowBatch(torch.from_numpy(input_ids), options, offsets, lengths)
    input_ids = np.where(mask, token_ids[packed_indices].reshape(mask.shape), pad_token_id)
    options = {"attention_mask": torch.from_numpy(mask)}
    return WindowBatch(torch.from_numpy(input_ids), options, max_length * np.arange(len(windows)))


def _compute_packed_attention(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    layout: _PackedLayout,
    dropout: float,
    scaling: float,
    **_options: Any,
) -> tuple[Tensor, None]:
    """Attend within each window: three (1, heads, tokens, size) to (1, tokens, heads, size)."""
    inputs = query, key, value, layout, scaling
    with torch.autocast(query.device.type, enabled=False):
        attend = _attend_with_flash if _supports_flash_attention(*inputs) else _attend_with_mask
        return attend(*inputs, dropout)[None], None


def _supports_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: _PackedLayout, scaling: float
) -> bool:
    """Return whether the variable-length kernel works, by comparing it with padding once.

    It needs an Ampere or later GPU and 16-bit inputs, and torch's operator for it is private.
    """
    input_type = query.device, query.dtype, query.shape[-1]
    if input_type not in _flash_attention_support:
        inputs, is_supported = (query, key, value, layout, scaling, 0.0), False
        with suppress(RuntimeError, AttributeError), torch.no_grad():
            errors = _attend_with_flash(*inputs) - (expected := _attend_with_mask(*inputs))
            is_token = torch.arange(len(errors), device=query.device) < layout.attention_mask.sum()
            is_supported = bool(errors[is_token].abs().max() <= expected.abs().max() / 32)
        _flash_attention_support[input_type] = is_supported
    return _flash_attention_support[input_type]


def _attend_with_flash(
    query: Tensor, key: Tensor, value: Tensor, layout: _PackedLayout, scaling: float, dropout: float
) -> Tensor:
    # torch's public `varlen_attn` has no dropout.
    max_length = max(layout.attention_mask.shape[1], LENGTH_MULTIPLE)
    return torch.ops.aten._flash_attention_forward(
        *(packed.squeeze(0).transpose(0, 1) for packed in (query, key, value)),
        layout.boundaries, layout.boundaries, max_length, max_length, dropout,
        is_causal=False, return_debug_mask=False, scale=scaling,
    )[0]  # fmt: skip


def _attend_with_mask(
    query: Tensor, key: Tensor, value: Tensor, layout: _PackedLayout, scaling: float, dropout: float
) -> Tensor:
    # On a CPU, the backward pass takes three times as long in bf16.
    dtype = torch.float32 if query.is_cpu else query.dtype

    def unpack_windows(packed: Tensor) -> Tensor:
        padded = packed.squeeze(0).transpose(0, 1).index_select(0, layout.packed_indices).to(dtype)
        return padded.unflatten(0, layout.attention_mask.shape).transpose(1, 2)

    output = functional.scaled_dot_product_attention(
        unpack_windows(query),
        unpack_windows(key),
        unpack_windows(value),
        layout.attention_mask[:, None, None],
        dropout,
        scale=scaling,
    )
    return output.transpose(1, 2).flatten(0, 1).index_select(0, layout.padded_indices)
