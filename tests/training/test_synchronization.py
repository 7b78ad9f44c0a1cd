"""Counts the operations that would make the host wait for a GPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from support import build_set_options, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.training.trainer import LOG_INTERVAL_STEPS, Trainer

FRENCH = SAMPLE_DATA / "ud/UD_French-Sample/fr_sample-ud-train.conllu"
DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OperatorRecorder(TorchDispatchMode):
    """Records each operator whose result's value or shape the host must read."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        is_blocking = DATA_DEPENDENT_TAGS & {*operator.tags}
        if operator is torch.ops.aten.index.Tensor:  # Only a mask gives a data-dependent shape.
            is_blocking = any(i is not None and i.dtype == torch.bool for i in arguments[1])
        if is_blocking:
            self.events.append(str(operator))
        return operator(*arguments, **options or {})


class CopyRecorder(TorchFunctionMode):
    """Records each method that copies a tensor to the host, which on a CPU runs no operator."""

    def __init__(self, events):
        super().__init__()
        self.events, self.host_tensor = events, None

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        is_copy = function.__name__ in ("cpu", "tolist", "numpy", "__array__")
        if is_copy and arguments[0] is not self.host_tensor:
            self.events.append(function.__name__)
            self.host_tensor = result
        return result


def test_recorders_detect_each_type_of_synchronization():
    tensor, events = torch.ones(3), []
    with OperatorRecorder(events), CopyRecorder(events):
        _ = tensor.sum().item(), bool(tensor[0]), tensor[tensor > 0], tensor.tolist()
        _ = tensor[torch.arange(2)], tensor.cpu().numpy()
    assert len(events) == 5


@pytest.mark.parametrize(("parser", "precision"), [("graph", "fp16"), ("arc-eager", "fp32")])
def test_twenty_steps_synchronize_once(tiny_recipe, tmp_path, monkeypatch, parser, precision):
    run_step, events = Trainer.run_step, []

    def run_step_and_record(self, batch, step, rates):
        if step == 1:  # The first step checks the attention kernel.
            events.clear()
        if step == 1 + LOG_INTERVAL_STEPS:
            assert events == ["cpu"]
            raise SystemExit(3)
        # As on a GPU. A CPU's sparse gradient has a data-dependent shape.
        self._task.encoder.transformer.get_input_embeddings().sparse = False
        return run_step(self, batch, step, rates)

    def train_and_record(self, *arguments, train_model=Trainer.train_model):
        with OperatorRecorder(events), CopyRecorder(events):
            return train_model(self, *arguments)

    monkeypatch.setattr(Trainer, "run_step", run_step_and_record)
    monkeypatch.setattr(Trainer, "train_model", train_and_record)
    options = build_set_options(
        model__parser=parser,
        machine__precision=precision,
        training__batch_subwords=60,
        training__frozen_epochs=0,
    )
    arguments = "--recipe", tiny_recipe, "--train", FRENCH, "--out", tmp_path
    assert run_udgraft("train", *arguments, *options).exit_code == 3
