"""Data-parallel AdamW, with gradient accumulation, loss scaling and bucketed all-reduce."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from udgraft.parser.encoder import Encoder
from udgraft.training.backends import Allreduce
from udgraft.training.checkpoint import load_checkpoint, save_checkpoint

ADAM_BETAS = (0.9, 0.99)
ADAM_EPSILON = 1e-6
MAX_GRADIENT_NORM = 5.0
BUCKET_SIZE = 2**24  # In weights: two or three of mBERT's layers.


class DistributedOptimizer:
    """Optimizes the trainable parameters of `model`, with a learning rate for each group."""

    def __init__(
        self,
        model: nn.Module,
        parameter_groups: Sequence[Sequence[nn.Parameter]],
        encoder: Encoder,
        weight_decay: float,
        allreduce: Allreduce | None,
    ):
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for parameter in self.parameters.values():  # Memory-mapped weights may be unaligned.
            parameter.data = parameter.data.clone()
        self._device, self.reducer = encoder.transformer.device, GradientReducer(allreduce, encoder)
        self._adamw = torch.optim.AdamW(
            [{"params": group} for group in parameter_groups],
            betas=ADAM_BETAS,
            eps=ADAM_EPSILON,
            weight_decay=weight_decay,
            fused=True,
        )
        is_fp16 = encoder.precision == torch.float16
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=is_fp16)

    def update_weights[Batch](
        self,
        compute_loss: Callable[[Batch], Tensor],
        micro_batches: Sequence[Batch],
        embedding_rows: Tensor | None,
        learning_rates: Sequence[float],
    ) -> Tensor:
        """Take one step, and return this rank's loss and the new loss scale as a device tensor.

        In fp16, a step whose gradients overflow leaves the weights unchanged.
        """
        for group, learning_rate in zip(self._adamw.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate
        trainable = [parameter for parameter in self.parameters.values() if parameter.requires_grad]
        self.reducer.reset_gradients(trainable)

        total_loss = torch.zeros((), device=self._device)
        self.scaler.scale(total_loss)  # This initializes the scaler on a rank without sentences.
        for batch in micro_batches:
            loss = compute_loss(batch)
            with self.reducer.overlap_reduction() if batch is micro_batches[-1] else nullcontext():
                self.scaler.scale(loss).backward()
            total_loss += loss.detach()

        self.reducer.finish_reduction(embedding_rows)
        self.scaler.unscale_(self._adamw)
        nn.utils.clip_grad_norm_(trainable, MAX_GRADIENT_NORM)
        self.scaler.step(self._adamw)
        self.scaler.update()
        # `get_scale` would synchronize with the device.
        return torch.stack([total_loss, self.scaler.scale(torch.ones_like(total_loss))])

    def save_state(self, path: Path, state: dict[str, Any]) -> None:
        state = state | {"scaler": self.scaler.state_dict()}
        save_checkpoint(path, self.parameters, self._adamw, state)

    def load_state(self, path: Path) -> dict[str, Any]:
        """Restore the weights, moments and loss scale from `path`, and return its `state`."""
        state = load_checkpoint(path, self.parameters, self._adamw)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        return state


class GradientReducer:
    """Sums gradients over ranks in buckets, concurrently with the backward pass.

    The word embeddings are half of the weights, so only the rows that a batch uses are sent.
    """

    def __init__(self, allreduce: Allreduce | None, encoder: Encoder):
        self._allreduce, self._encoder = allreduce, encoder
        embeddings = encoder.transformer.get_input_embeddings()
        self._embeddings: nn.Parameter = embeddings.weight
        self.reduces_embeddings = allreduce is not None and self._embeddings.requires_grad
        # With a dense gradient, a CPU would spend a tenth of each step on page faults.
        embeddings.sparse = self._embeddings.is_cpu
        # Each bucket is a buffer and the parameters whose gradients are views of it.
        self._buckets: list[tuple[Tensor, set[nn.Parameter]]] = []
        self._unsent_buckets: deque[tuple[Tensor, set[nn.Parameter]]] = deque()
        self._completion_callbacks: list[Callable[[], object]] = []

    def collate_embedding_rows(self, token_ids: NDArray[np.int32]) -> Tensor:
        """Return the embedding rows to reduce for a global batch with `token_ids`."""
        return torch.from_numpy(np.union1d(self._encoder.special_ids, token_ids))

    def reset_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Clear the gradients of this step's trainable `parameters`, given in forward order."""
        if self._embeddings.requires_grad:
            if self._embeddings.grad is None:
                self._embeddings.grad = torch.empty_like(self._embeddings)
            self._embeddings.grad.zero_()
        dense_parameters = [p for p in reversed(parameters) if p is not self._embeddings]
        if self._allreduce is None:
            for parameter in dense_parameters:
                parameter.grad = None
            return
        if sum(len(members) for _, members in self._buckets) != len(dense_parameters):
            self._buckets = [*_allocate_buckets(dense_parameters)]
        self._unsent_buckets = deque((buffer.zero_(), {*group}) for buffer, group in self._buckets)

    @contextmanager
    def overlap_reduction(self) -> Iterator[None]:
        """During a step's last backward pass, start each bucket's all-reduce once it is ready."""
        buckets = self._unsent_buckets

        def mark_gradient_ready(parameter: nn.Parameter) -> None:
            for _, pending in buckets:
                pending.discard(parameter)
            # All ranks must use the same bucket order, whichever parameters receive gradients.
            while buckets and not buckets[0][1]:
                self._start_allreduce(buckets.popleft()[0])

        with ExitStack() as hooks:
            for member in (member for _, pending in buckets for member in pending):
                hooks.enter_context(member.register_post_accumulate_grad_hook(mark_gradient_ready))
            yield

    def finish_reduction(self, embedding_rows: Tensor | None) -> None:
        """Reduce the remaining buckets and the `embedding_rows`, and wait for all reductions."""
        while self._unsent_buckets:
            self._start_allreduce(self._unsent_buckets.popleft()[0])
        gradient = self._embeddings.grad if self._embeddings.requires_grad else None
        if embedding_rows is not None and gradient is not None:
            self._start_allreduce(rows := gradient[embedding_rows])
            self._completion_callbacks.append(lambda: gradient.index_copy_(0, embedding_rows, rows))
        for callback in self._completion_callbacks:
            callback()
        self._completion_callbacks.clear()

    def _start_allreduce(self, gradients: Tensor) -> None:
        """Start summing `gradients` in place. In fp16 training they are sent in 16 bits."""
        assert self._allreduce
        payload = gradients.half() if self._encoder.precision == torch.float16 else gradients
        self._completion_callbacks += [self._allreduce(payload), lambda: gradients.copy_(payload)]


def _allocate_buckets(parameters: list[nn.Parameter]) -> Iterator[tuple[Tensor, set[nn.Parameter]]]:
    """Yield buffers of about `BUCKET_SIZE`, each with the `parameters` whose gradients it holds."""
    bucket_indices = np.cumsum([parameter.numel() for parameter in parameters]) // BUCKET_SIZE
    for _, pairs in groupby(zip(bucket_indices, parameters, strict=True), lambda pair: pair[0]):
        members = [parameter for _, parameter in pairs]
        sizes = [parameter.numel() for parameter in members]
        buffer = members[0].new_empty(sum(sizes))
        for parameter, view in zip(members, buffer.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)
        yield buffer, {*members}
