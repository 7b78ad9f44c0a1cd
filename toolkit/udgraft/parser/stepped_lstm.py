"""An LSTM for inference on a CPU, with one matrix product and one kernel call for each step."""

import numpy as np
import torch
from torch import Tensor, nn

from udgraft.kernels import compile_kernel
from udgraft.parser.int8_product import FloatArray

# The inputs are layer-normalized and the hidden state lies in (-1, 1). With this gain their ranges
# are similar, so they can share one quantization step.
STATE_GAIN = np.float32(4)
_TANH_LIMIT, _HALF = np.float32(4.97), np.float32(0.5)
_TANH_NUMERATOR = tuple(map(np.float32, (135135, 17325, 378)))
_TANH_DENOMINATOR = tuple(map(np.float32, (135135, 62370, 3150, 28)))


class SteppedLstm(nn.Module):
    """Equals a one-layer `nn.LSTM`, but its weights are one `nn.Linear`, which can be quantized."""

    def __init__(self, lstm: nn.Module):
        super().__init__()
        input_weight, state_weight, input_bias, state_bias = (p.detach() for p in lstm.parameters())
        self._state_size = state_weight.shape[1]
        weight = torch.cat([input_weight, state_weight / float(STATE_GAIN)], 1)
        self.gates = nn.Linear(*weight.T.shape)
        self.gates.load_state_dict({"weight": weight, "bias": input_bias + state_bias})

    def forward(self, inputs: Tensor) -> tuple[Tensor, None]:
        """Return (length, sentences, state size) for (length, sentences, input size) `inputs`."""
        length, sentence_count, input_size = inputs.shape
        outputs = torch.empty(length, sentence_count, self._state_size)
        cells = np.zeros((sentence_count, self._state_size), np.float32)
        operand = torch.zeros(sentence_count, input_size + self._state_size)
        operand_array = operand.numpy()
        for step_inputs, states in zip(inputs.numpy(), outputs.numpy(), strict=True):
            operand_array[:, :input_size] = step_inputs
            _update_states(self.gates(operand).numpy(), cells, states)
            np.multiply(states, STATE_GAIN, operand_array[:, input_size:])
        return outputs, None


@compile_kernel(fastmath=True, error_model="numpy")
def _update_states(gates: FloatArray, cells: FloatArray, states: FloatArray) -> None:
    """Update `cells` and `states` from the input, forget, cell and output `gates`' logits."""
    size = cells.shape[1]
    for row in range(len(cells)):
        # Unpacking a matrix would give strided rows, which prevent vectorization.
        input_gate, forget_gate = gates[row, :size], gates[row, size : 2 * size]
        update, output_gate = gates[row, 2 * size : 3 * size], gates[row, 3 * size :]
        cell, state = cells[row], states[row]
        for unit in range(size):
            retained = _compute_sigmoid(forget_gate[unit]) * cell[unit]
            cell[unit] = retained + _compute_sigmoid(input_gate[unit]) * _compute_tanh(update[unit])
        for unit in range(size):
            state[unit] = _compute_sigmoid(output_gate[unit]) * _compute_tanh(cell[unit])


@compile_kernel(fastmath=True, error_model="numpy", inline="always")
def _compute_tanh(value: np.float32) -> np.float32:
    """Return a Padé approximant, which vectorizes and has an error of at most 1e-4."""
    value = min(max(value, -_TANH_LIMIT), _TANH_LIMIT)
    square, (a, b, c), (d, e, f, g) = value * value, _TANH_NUMERATOR, _TANH_DENOMINATOR
    numerator = value * (a + square * (b + square * (c + square)))
    return numerator / (d + square * (e + square * (f + square * g)))


@compile_kernel(fastmath=True, error_model="numpy", inline="always")
def _compute_sigmoid(value: np.float32) -> np.float32:
    return _HALF + _HALF * _compute_tanh(_HALF * value)
