import shutil
from types import SimpleNamespace

import pytest
import torch

from support import run_udgraft
from udgraft.distributed.process_group import ProcessGroup
from udgraft.parser.device import has_kernels_for
from udgraft.workflows import doctor


def test_all_checks_pass_on_working_machine(tiny_recipe, tmp_path):
    result = run_udgraft(
        "doctor", "--encoder", tiny_recipe.parent / "encoder", "--out", tmp_path / "a"
    )
    assert result.exit_code == 0
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["ok"] * 6


def test_each_failure_has_a_hint(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "file").touch()
    result = run_udgraft("doctor", "--gpu", "--encoder=no/such", "--out", tmp_path / "file" / "run")
    failures = [line for line in result.stdout.splitlines() if line.startswith("FAULT")]
    assert result.exit_code == 1
    for failure, phrase in zip(
        failures, ["none is visible", "udgraft fetch", "--bind"], strict=True
    ):
        assert phrase in failure


def test_encoder_check_reports_the_load_error(tiny_recipe, tmp_path):
    encoder = shutil.copytree(tiny_recipe.parent / "encoder", tmp_path / "encoder")
    (encoder / "config.json").write_text("{")
    result = run_udgraft("doctor", "--encoder", encoder)
    assert result.exit_code == 1
    assert "config.json" in result.stdout
    assert "udgraft fetch" not in result.stdout


def test_shared_gpu_fails_device_check(monkeypatch):
    monkeypatch.setattr(doctor, "choose_device", lambda *_: torch.device("cuda", 0))
    gpu = SimpleNamespace(uuid="the same", name="V100")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu.name)
    process_group = ProcessGroup(
        size=2, communicator=SimpleNamespace(allgather=lambda value: [value, value])
    )
    results = {
        result.name: result for result in doctor.run_checks(process_group, "no/such", True, [])
    }
    assert "ranks share a GPU" in results["device"].message
    assert "allreduce" not in results


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((7, 0), ["sm_70", "sm_90"], True),
        ((7, 0), ["sm_75", "sm_120", "compute_120"], False),
        ((8, 9), ["sm_86"], True),
        ((12, 0), ["sm_90a"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
    ],
)
def test_has_kernels_for_matches_capability(capability, architectures, expected):
    assert has_kernels_for(capability, architectures) is expected
