"""The forward pass of a BERT or RoBERTa encoder over packed windows, one layer at a time.

Unlike the transformers library's, it can reuse the output of frozen layers, and can restrict the
last layer to the tokens that are read.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from udgraft.parser.batching import CPU_BATCH_SUBWORDS, split_into_batches
from udgraft.parser.collation import WindowBatch, collate_windows
from udgraft.parser.precision import LENGTH_MULTIPLE

MAX_CACHE_BYTES = 2**30


def run_layers(
    transformer: Any, batch: WindowBatch, layer_count: int, known_outputs: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Return the (1, tokens, hidden size) output of the embeddings and of `layer_count` layers.

    `known_outputs` is a prefix of the result, which is not computed again.
    """
    position_ids, layout = batch.options["position_ids"], batch.options["layout"]
    outputs = [*known_outputs] or [
        transformer.embeddings(input_ids=batch.input_ids, position_ids=position_ids)
    ]
    for layer in [*transformer.encoder.layer][len(outputs) - 1 : layer_count]:
        outputs.append(layer(outputs[-1], layout=layout))
    return outputs


def run_last_layer(transformer: Any, batch: WindowBatch, inputs: Tensor, indices: Tensor) -> Tensor:
    """Return the last layer's (`indices`, hidden size) output for (1, tokens, size) `inputs`."""
    layer, rows = transformer.encoder.layer[-1], indices
    if inputs.is_cpu:
        rows = functional.pad(indices, (0, -len(indices) % LENGTH_MULTIPLE))
    context, _ = layer.attention.self(inputs, layout=batch.options["layout"])
    attended = layer.attention.output(context.index_select(1, rows), inputs.index_select(1, rows))
    return layer.feed_forward_chunk(attended)[0, : len(indices)]


class FrozenLayerCache:
    """The output of the first `layer_count` layers of `transformer` on a CPU, for each window.

    Only `add_windows` stores outputs, so their rounding does not depend on the order of the
    training batches, and a resumed run equals an uninterrupted one.
    """

    def __init__(self, transformer: Any, layer_count: int, pad_token_id: int):
        self._transformer, self._pad_token_id = transformer, pad_token_id
        self.layer_count, self._byte_count = layer_count, 0
        self._outputs: dict[bytes, Tensor] = {}

    def add_windows(self, windows: Sequence[NDArray[np.int64]]) -> None:
        """Store the output for each of the `windows`, until `MAX_CACHE_BYTES` is reached."""
        new = [*{w.tobytes(): w for w in windows if w.tobytes() not in self._outputs}.values()]
        lengths = np.array([*map(len, new)], np.intp)
        order = lengths.argsort(kind="stable")
        for indices in split_into_batches(order, lengths, CPU_BATCH_SUBWORDS):
            if self._byte_count >= MAX_CACHE_BYTES:
                return
            outputs = self._compute_outputs([new[index] for index in indices])
            self._byte_count += sum(output.nbytes for output in outputs.values())
            self._outputs |= outputs

    def get_outputs(self, batch: WindowBatch) -> list[Tensor]:
        """Return `run_layers` of `batch` for the frozen layers, computing only uncached windows."""
        assert batch.lengths is not None
        token_ids = batch.input_ids[0].numpy()
        windows = np.split(token_ids, batch.lengths.cumsum())[:-1]
        missing = [window for window in windows if window.tobytes() not in self._outputs]
        computed = self._compute_outputs(missing) if missing else {}
        keys = (window.tobytes() for window in windows)
        outputs = torch.cat([computed[k] if k in computed else self._outputs[k] for k in keys], 1)
        return [*functional.pad(outputs, (0, 0, 0, len(token_ids) - outputs.shape[1])).split(1)]

    def _compute_outputs(self, windows: Sequence[NDArray[np.int64]]) -> dict[bytes, Tensor]:
        """Return (1 + layers, tokens, hidden size) for each of `windows`, keyed by its bytes."""
        batch = collate_windows(windows, self._transformer, self._pad_token_id)
        outputs = torch.cat(run_layers(self._transformer, batch, self.layer_count))
        return {
            window.tobytes(): outputs[:, offset : offset + len(window)]
            for window, offset in zip(windows, batch.offsets, strict=True)
        }
