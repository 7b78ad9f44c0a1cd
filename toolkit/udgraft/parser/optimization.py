"""Inference-only optimization of an encoder. All calls to private oneDNN operators are here.

torch's own fp32 products use MKL, which is half as fast as oneDNN on AMD's AVX-512 cores.
"""

import platform
from collections.abc import Callable, Iterable
from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from udgraft.errors import InputError
from udgraft.kernels import compile_kernel
from udgraft.parser import int8_product
from udgraft.parser.collation import PACKABLE_MODEL_TYPES
from udgraft.parser.encoder import Encoder
from udgraft.parser.int8_product import FloatArray
from udgraft.parser.precision import select_precision
from udgraft.parser.stepped_lstm import SteppedLstm
from udgraft.parser.word_encoder import WordEncoder
from udgraft.runs.defaults import ParsingPrecision

# SmoothQuant's exponent: how much of a channel's range moves to the weights (Xiao et al. 2023).
MIGRATION_STRENGTH = 0.35
_QUANTIZATION_LEVELS = np.float32(255)
_ZERO_POINT = 128
# An encoder has the same outlier channels on any text, so a few scripts suffice to find them.
_CALIBRATION_SENTENCES = (
    "In 1905 , the otter ( Lutra lutra ) swam across two rivers , and nobody saw it .",
    "Ночью шёл дождь , а утром выглянуло солнце !",
    "猫 が 魚 を 食べ た 。",
    "هل قرأت الكتاب ؟",
    "Mtoto alicheza - lakini hakulala .",
)


def optimize_for_inference(encoder: Encoder, precision: ParsingPrecision) -> None:
    """Convert `encoder`'s linear layers to `precision`. It can then not be trained or saved."""
    device, model_type = encoder.eval().transformer.device, encoder.transformer.config.model_type
    if (
        isinstance(encoder, WordEncoder)
        and precision in ("auto", "int8")
        and supports_onednn(device)
    ):
        convert_lstms_to_int8(encoder.transformer.layers)
        return
    # Other architectures may access a linear layer's weight directly.
    can_use_onednn = model_type in PACKABLE_MODEL_TYPES and supports_onednn(device)
    if precision == "int8":
        if not can_use_onednn:
            message = "precision int8 needs an x86 CPU, no GPU, and a BERT or RoBERTa encoder"
            raise InputError(f"{message}; got {platform.machine()}, {device.type}, {model_type}")
        encoder.precision = torch.float32
        sentences = [encoder.splitter.split_words(text.split()) for text in _CALIBRATION_SENTENCES]
        convert_linears_to_int8(encoder, lambda: encoder.embed_words(sentences))
        encoder.precision = select_precision(device, "auto")  # This now affects only the heads.
        return
    encoder.precision = select_precision(device, precision)
    if encoder.precision == torch.float32 and can_use_onednn:
        convert_linears_to_fp32(encoder)
    for module in encoder.modules():
        if isinstance(module, nn.Linear):
            module.to(encoder.precision)


def supports_onednn(device: torch.device) -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


def convert_linears_to_fp32(model: nn.Module) -> None:
    _replace_linears(model, Fp32Linear)


def convert_linears_to_int8(model: nn.Module, run_calibration: Callable[[], object]) -> None:
    """Quantize each linear layer of `model` that `run_calibration` calls, using its inputs."""
    samples: dict[nn.Module, Tensor] = {}

    def record_inputs(linear: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        samples[linear] = inputs[0].flatten(0, -2).float()

    def quantize_linear(linear: nn.Linear) -> nn.Module:
        return Int8Linear(linear, samples[linear]) if linear in samples else linear

    with ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(record_inputs))
        run_calibration()
    _replace_linears(model, quantize_linear)


def convert_lstms_to_int8(layers: Iterable[nn.ModuleList]) -> None:
    for lstms in layers:
        for index, lstm in enumerate(map(SteppedLstm, lstms)):
            # Normalized inputs have no outlier channels, so they need no calibration.
            _replace_linears(lstm, lambda x: Int8Linear(x, torch.zeros(1, x.in_features)))
            lstms[index] = lstm


class Fp32Linear(nn.Module):
    def __init__(self, linear: nn.Linear):
        super().__init__()
        self._weight, self._bias = linear.weight.detach(), _get_bias(linear)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")


class Int8Linear(nn.Module):
    """A linear layer quantized per output channel and per token, so independent of the batch."""

    def __init__(self, linear: nn.Linear, samples: Tensor):
        """Quantize `linear`, calibrated on the (tokens, input channels) `samples`."""
        super().__init__()
        # Without smoothing, outlier channels would leave few quantization levels for the others.
        means = samples.mean(0)
        ranges = (samples - means).abs().amax(0)
        smoothing = (ranges / ranges.median().clamp(min=1e-6)).clamp(min=1) ** MIGRATION_STRENGTH
        self._means, self._gains = means.numpy(), (1 / smoothing).numpy()
        self._bias = _get_bias(linear).addmv(linear.weight.detach(), means).numpy()

        weight = linear.weight.detach() * smoothing
        # Without VNNI, products accumulate in 16 bits, which 8-bit weights would overflow.
        max_level = 127 if torch.cpu._is_vnni_supported() else 63
        self._scales = weight.abs().amax(1).clamp(min=1e-12) / max_level
        is_tiled = not any(size % int8_product.TILE_SIZE for size in weight.shape)
        uses_own_kernel = is_tiled and max_level < 127 and int8_product.has_avx2_only()
        if uses_own_kernel:
            self._scales = int8_product.compute_weight_scales(weight)
        quantized = weight.div_(self._scales[:, None]).round_()
        self._weight_sums = (quantized.sum(1) * self._scales).numpy()
        quantized = quantized.to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(quantized, None)
        self._tiles = int8_product.pack_weights(quantized) if uses_own_kernel else None
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2).float().contiguous().numpy()
        quantized, scales, offsets = _quantize_rows(rows, self._means, self._gains)
        if self._tiles is not None and torch.get_num_threads() == 1:  # The kernel has one thread.
            scaled = int8_product.multiply_quantized(quantized, self._tiles, self._scales.numpy())
            products, offsets = torch.from_numpy(scaled), offsets - _ZERO_POINT * scales
        else:
            products = torch.ops.onednn.qlinear_pointwise(
                torch.from_numpy(quantized), 1.0, _ZERO_POINT, self._weight, self._scales,
                self._zero_points, None, 1.0, 0, torch.float32, "none", [], "",
            )  # fmt: skip
        _dequantize_rows(products.numpy(), scales, offsets, self._weight_sums, self._bias)
        return products.unflatten(0, inputs.shape[:-1])


def _replace_linears(model: nn.Module, convert: Callable[[nn.Linear], nn.Module]) -> None:
    for parent in [module for module in model.modules() if not isinstance(module, nn.Linear)]:
        for name, child in [*parent.named_children()]:
            if isinstance(child, nn.Linear):
                setattr(parent, name, convert(child))


def _get_bias(linear: nn.Linear) -> Tensor:
    return torch.zeros(linear.out_features) if linear.bias is None else linear.bias.detach()


@compile_kernel(fastmath=True, error_model="numpy")
def _quantize_rows(
    rows: FloatArray, means: FloatArray, gains: FloatArray
) -> tuple[NDArray[np.uint8], FloatArray, FloatArray]:
    """Return `q`, scales and offsets with (row - means) * gains ≈ offset + scale * (q - 128)."""
    quantized, smoothed = np.empty(rows.shape, np.uint8), np.empty(len(means), np.float32)
    scales, offsets = np.empty(len(rows), np.float32), np.empty(len(rows), np.float32)
    for row in range(len(rows)):
        for channel in range(len(means)):
            smoothed[channel] = (rows[row, channel] - means[channel]) * gains[channel]
        low, high = _compute_value_range(smoothed)
        scales[row] = scale = (high - low) / _QUANTIZATION_LEVELS + np.float32(1e-12)
        offsets[row] = low + _ZERO_POINT * scale
        for channel in range(len(means)):
            quantized[row, channel] = np.int32((smoothed[channel] - low) / scale + np.float32(0.5))
    return quantized, scales, offsets


@compile_kernel()
def _compute_value_range(values: FloatArray) -> tuple[np.float32, np.float32]:
    """Return the minimum and maximum of `values` and 0, by a vectorized integer reduction."""
    signed, unsigned = values.view(np.int32), values.view(np.uint32)
    high, low = np.int32(0), np.uint32(2**31)  # The bit patterns of 0.0 and -0.0.
    for index in range(len(values)):
        high, low = max(high, signed[index]), max(low, unsigned[index])
    return np.uint32(low).view(np.float32), np.int32(high).view(np.float32)


@compile_kernel(fastmath=True)
def _dequantize_rows(
    products: FloatArray,
    scales: FloatArray,
    offsets: FloatArray,
    sums: FloatArray,
    bias: FloatArray,
) -> None:
    """Convert the (tokens, outputs) `products` of quantized rows to layer outputs, in place."""
    for index in range(len(products)):
        row, scale, offset = products[index], scales[index], offsets[index]
        for channel in range(len(row)):
            row[channel] = scale * row[channel] + offset * sums[channel] + bias[channel]
