"""GPU results compared with CPU results, and the transfer of batches to the GPU."""

import os
import signal
import subprocess
import threading
from itertools import islice

import pytest
import torch

from support import (
    INPUTS,
    NO_DROPOUT,
    assert_input_error,
    assert_valid_ud,
    build_set_options,
    build_udgraft_command,
    compute_max_weight_difference,
    run_udgraft,
)
from udgraft.api import load, read, score
from udgraft.data.directory import SAMPLE_DATA
from udgraft.distributed.signals import STOPPED_EXIT_CODE
from udgraft.parser.collation import map_tensors
from udgraft.parser.serialization import load_model
from udgraft.training.masked_lm_task import MaskedLmTask
from udgraft.training.parser_task import ParserTask
from udgraft.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU: make test-gpu")

FRENCH = SAMPLE_DATA / "ud/UD_French-Sample/fr_sample-ud-train.conllu"
SMALL_TREEBANK = INPUTS / "multiword_tokens.conllu"


def run_on_cpu(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.check_output(build_udgraft_command(*arguments), env=environment, text=True)


@pytest.fixture
def build_train_arguments(tiny_recipe, tmp_path):
    def build_command(source, out="run", **values):
        options = ["--recipe", tiny_recipe, "--train", source, "--out", tmp_path / out]
        return ["train", *options, *build_set_options(**values)]

    return build_command


def test_gpu_training_matches_cpu_weights(build_train_arguments, tmp_path):
    run_on_cpu(*build_train_arguments(FRENCH, "cpu", **NO_DROPOUT))
    torch.cuda.reset_peak_memory_stats()
    assert run_udgraft(*build_train_arguments(FRENCH, **NO_DROPOUT)).exit_code == 0
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    assert compute_max_weight_difference(tmp_path / "run/model", tmp_path / "cpu/model") < 1e-3


def test_two_ranks_give_the_same_weights_as_one(build_train_arguments, tmp_path):
    """The ranks use NCCL if there are two GPUs."""
    subprocess.run(
        build_udgraft_command(*build_train_arguments(FRENCH, "two", **NO_DROPOUT), ranks=2),
        check=True,
    )
    run_udgraft(*build_train_arguments(FRENCH, **NO_DROPOUT))
    assert compute_max_weight_difference(tmp_path / "run/model", tmp_path / "two/model") < 1e-3


def test_gpu_parsing_matches_cpu_trees(tiny_model):
    expected = run_on_cpu("parse", tiny_model, FRENCH, "--precision", "fp32")
    assert run_udgraft("parse", tiny_model, FRENCH, "--precision", "fp32").stdout == expected


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_changes_few_arcs(tiny_model, precision):
    exact, rounded = (
        load(tiny_model, precision=p).parse(read(FRENCH)) for p in ("fp32", precision)
    )
    assert score(exact, rounded)["LAS"].f1 > 95


@pytest.mark.parametrize(
    ("parser", "precision", "ranks"),
    [("graph", "bf16", 1), ("graph", "fp16", 1), ("graph", "fp16", 2), ("arc-eager", "bf16", 1)],
)
def test_half_precision_training_fits_the_data(
    build_train_arguments, tmp_path, parser, precision, ranks
):
    options = {"model__parser": parser, "machine__precision": precision, **NO_DROPOUT}
    arguments = build_train_arguments(
        SMALL_TREEBANK, training__epochs=120, training__encoder_rate=3e-3, **options
    )
    subprocess.run(build_udgraft_command(*arguments, ranks=ranks), check=True)
    assert (
        run_udgraft("parse", tmp_path / "run/model", SMALL_TREEBANK).stdout
        == SMALL_TREEBANK.read_text()
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resumed_run_equals_uninterrupted_run(
    build_train_arguments, tmp_path, monkeypatch, precision
):
    assert (
        run_udgraft(
            *build_train_arguments(FRENCH, "uninterrupted", machine__precision=precision)
        ).exit_code
        == 0
    )
    run_step = Trainer.run_step

    def run_step_and_signal(self, batch, step, rates):
        if step == 3:
            os.kill(os.getpid(), signal.SIGUSR1)
        return run_step(self, batch, step, rates)

    monkeypatch.setattr(Trainer, "run_step", run_step_and_signal)
    codes = [
        run_udgraft(*build_train_arguments(FRENCH, machine__precision=precision)).exit_code
        for _ in range(2)
    ]
    assert codes == [STOPPED_EXIT_CODE, 0]
    # GPU reductions are nondeterministic.
    assert (
        compute_max_weight_difference(tmp_path / "run/model", tmp_path / "uninterrupted/model")
        < 1e-3
    )


def test_augment_with_adaptation_produces_a_portable_model(tiny_recipe, tmp_path):
    options = build_set_options(adapt__subwords=12_000, machine__precision="auto")
    options += ["--recipe", tiny_recipe, "--data", SAMPLE_DATA, "--out", tmp_path]
    result = run_udgraft("augment", "--langs", "br,tl,yo", "--student", "--ranks=1", *options)
    assert result.exit_code == 0, result.stderr
    assert_valid_ud(*(tmp_path / f"{code}.conllu" for code in ("br", "tl", "yo")))
    assert run_on_cpu("parse", tmp_path / "student/model", SMALL_TREEBANK).count("\troot\t") > 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_flash_attention_matches_padded_attention(tiny_model, monkeypatch, dtype):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("FlashAttention needs an Ampere or later GPU")
    monkeypatch.setattr("udgraft.parser.collation._flash_attention_support", support := {})
    encoder, gradients = load_model(tiny_model).encoder.cuda(), []
    encoder.precision = dtype
    sentences = [encoder.splitter.split_words(s.forms) for s in islice(read(FRENCH), 9)]
    for expected_support in (True, False):
        loss = encoder.embed_words(sentences)[..., 0].sum()
        tensors = torch.autograd.grad(loss, [*encoder.parameters()])
        gradients.append(torch.cat([tensor.flatten() for tensor in tensors]))
        assert [*support.values()] == [expected_support]
        support.update(dict.fromkeys(support, False))
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


def test_twenty_training_steps_synchronize_once(build_train_arguments, monkeypatch):
    run_step = Trainer.run_step

    def run_step_and_count(self, batch, step, rates):
        torch.cuda.set_sync_debug_mode("warn" if 1 <= step <= 20 else "default")
        return run_step(self, batch, step, rates)

    monkeypatch.setattr(Trainer, "run_step", run_step_and_count)
    options = {"training__batch_subwords": 60, "training__frozen_epochs": 0}
    arguments = build_train_arguments(FRENCH, machine__precision="fp16", **options)
    with pytest.warns(UserWarning, match="called a synchronizing") as warnings:
        assert run_udgraft(*arguments).exit_code == 0
    assert sum("called a synchronizing" in str(warning.message) for warning in warnings) == 1


def test_int8_is_rejected_on_a_gpu(tiny_model):
    assert_input_error(run_udgraft("parse", tiny_model, FRENCH, "--precision", "int8"), "no GPU")


def list_tensors(batch):
    tensors = []
    map_tensors(tensors.append, batch)
    return tensors


@pytest.mark.parametrize(
    ("task_type", "parser"),
    [(ParserTask, "graph"), (ParserTask, "arc-eager"), (MaskedLmTask, "graph")],
)
def test_batches_are_prefetched_and_pinned_and_forward_does_not_synchronize(
    build_train_arguments, tiny_recipe, tmp_path, monkeypatch, task_type, parser
):
    collate, compute_loss = task_type.collate_micro_batches, task_type.compute_loss
    run_step, threads, is_pinned, is_on_gpu, steps = Trainer.run_step, set(), [], [], []

    def collate_and_record(self, *arguments):
        threads.add(threading.current_thread())
        return collate(self, *arguments)

    def compute_loss_and_record(self, batch):
        is_on_gpu.extend(tensor.is_cuda for tensor in list_tensors(batch))
        # The first call checks the attention kernel, and reads the result.
        torch.cuda.set_sync_debug_mode("error" if len(steps) > 1 else "default")
        try:
            return compute_loss(self, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def run_step_and_record(self, batch, step, rates):
        steps.append(step)
        is_pinned.extend(tensor.is_pinned() for tensor in list_tensors(batch))
        return run_step(self, batch, step, rates)

    monkeypatch.setattr(task_type, "collate_micro_batches", collate_and_record)
    monkeypatch.setattr(task_type, "compute_loss", compute_loss_and_record)
    monkeypatch.setattr(Trainer, "run_step", run_step_and_record)
    arguments = build_train_arguments(FRENCH, model__parser=parser, machine__precision="fp16")
    if task_type is MaskedLmTask:
        arguments = ["augment", "--langs=br", "--ranks=1", "--set=adapt.subwords=3000"]
        arguments += ["--recipe", tiny_recipe, "--data", SAMPLE_DATA, "--out", tmp_path]
    result = run_udgraft(*arguments)
    assert result.exit_code == 0, result.stderr
    assert {*is_pinned} == {*is_on_gpu} == {True}
    assert threading.main_thread() not in threads
