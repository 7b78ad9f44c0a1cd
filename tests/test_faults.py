"""System failures and corrupt stored files must give a one-line error and lose no data."""

import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import zlib
from pathlib import Path

import pytest
import torch

from stored.fixtures import AUGMENT, MODEL, stored  # noqa: F401
from support import (
    assert_input_error,
    build_udgraft_command,
    compute_max_weight_difference,
    run_udgraft,
)
from udgraft.distributed.signals import handle_stop_signals
from udgraft.errors import format_user_error
from udgraft.io.files import compute_checksum, read_json, write_atomically
from udgraft.parser.metadata import read_model_metadata
from udgraft.parser.serialization import load_model, save_model
from udgraft.training.checkpoint import read_checkpoint_state
from udgraft.training.trainer import Trainer
from udgraft.treebank.conllu import parse_conllu

pytestmark = pytest.mark.usefixtures("stored")

TREEBANK = Path("data/ud/UD_French-Sample/fr_sample-ud-train.conllu")
TRAIN = ["train", "--recipe=stored.toml", "--set=training.epochs=1", "--init", MODEL]
TRAIN += ["--train", TREEBANK, "--out"]


def truncate_to_half(path):
    os.truncate(path, path.stat().st_size // 2)


def run_subprocess(*arguments, **options):
    """Run the CLI in a subprocess, with real standard streams and resource limits."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.run(build_udgraft_command(*arguments), **options)


@pytest.fixture
def send_sigint():
    """Install the SIGINT handler, which background jobs lack; yield a function to raise it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


def test_sigint_saves_checkpoint_and_corrupt_checkpoint_is_reported(send_sigint, monkeypatch):
    assert run_udgraft(*TRAIN, "uninterrupted").exit_code == 0
    update = Trainer.run_step

    def update_and_interrupt(self, batch, step, rates):
        if step == 1:
            send_sigint()
        return update(self, batch, step, rates)

    monkeypatch.setattr(Trainer, "run_step", update_and_interrupt)
    result = run_udgraft(*TRAIN, "stopped")
    assert result.exit_code == 130
    assert "The same command resumes" in result.stderr
    checkpoint = shutil.copytree("stopped", Path("copied")) / "checkpoints/latest.safetensors"
    assert "Resuming at step 3" in run_udgraft(*TRAIN, "stopped").stderr
    assert compute_max_weight_difference(Path("stopped/model"), Path("uninterrupted/model")) == 0

    truncate_to_half(checkpoint)
    assert_input_error(run_udgraft(*TRAIN, "copied"), "latest.safetensors: corrupt", "delete it")
    assert checkpoint.exists()


@pytest.mark.usefixtures("send_sigint")
def test_sigint_saves_checkpoint_on_two_ranks():
    command = build_udgraft_command(*TRAIN, "stopped", "--set=training.epochs=10000", ranks=2)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, start_new_session=True, **streams) as process:
        assert any("Starting at step 1" in line for line in process.stdout)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
        output = process.stdout.read()
    assert process.returncode
    assert "Traceback" not in output
    step = read_checkpoint_state(Path("stopped/checkpoints/latest.safetensors"))["position"]["step"]
    assert f"Stopped after step {step}." in output


def test_second_sigint_interrupts_immediately(send_sigint):
    stop_flags = []

    def send_sigint_twice():
        with handle_stop_signals() as stop:
            for _ in range(2):
                send_sigint()
                stop_flags.append(stop.is_set())

    with pytest.raises(KeyboardInterrupt):
        send_sigint_twice()
    assert stop_flags == [True]
    with handle_stop_signals() as stop:
        assert not stop.is_set()


def test_interrupt_between_renames_preserves_old_directory(monkeypatch):
    before, rename = compute_checksum(Path("pipeline")), Path.rename

    def rename_and_interrupt(path, target):
        rename(path, target)
        if path.name == "pipeline":
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_and_interrupt)
    with pytest.raises(KeyboardInterrupt), write_atomically(Path("pipeline")) as temporary_path:
        temporary_path.mkdir()
    assert compute_checksum(Path("pipeline")) == before
    assert not [*Path().glob(".draft-*")]


def test_closed_pipe_exits_without_message():
    reader, writer = os.pipe()
    os.close(reader)
    result = run_subprocess("treebank", "morph", TREEBANK, "--crop", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, "")


def test_full_disk_on_stdout_gives_one_line_error():
    with Path("/dev/full").open("w") as full:
        result = run_subprocess("treebank", "morph", TREEBANK, "--crop", stdout=full)
    assert (result.returncode, result.stderr) == (1, "Error: No space left on device\n")


def test_closed_stdin_is_read_as_empty():
    result = run_subprocess("treebank", "sample", "-", preexec_fn=lambda: os.close(0))
    assert result.stderr == "Error: <stdin>: no sentences to draw from\n"


def test_unencodable_character_is_escaped():
    Path("a.conllu").write_text("1\ta\t_\tẸ" + "\t_" * 6 + "\n\n", "utf-8")
    environment = os.environ | {"PYTHONIOENCODING": "latin-1"}
    result = run_subprocess(
        "treebank", "check", "a.conllu", env=environment, stdout=subprocess.PIPE
    )
    assert r"\u1eb8" in result.stdout


def test_failed_write_preserves_old_output():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    Path("old.conllu").write_text("old")
    result = run_subprocess(
        "treebank",
        "morph",
        TREEBANK,
        "--crop",
        "-oold.conllu",
        "--overwrite",
        preexec_fn=limit_file_size,
    )
    assert result.stderr.endswith("old.conllu: File too large\n")
    assert [path.read_text() for path in Path().glob("*old.conllu")] == ["old"]


def test_replaced_output_keeps_file_mode_and_redirected_stdin_is_protected():
    Path("private.conllu").touch(0o600)
    assert run_udgraft("treebank", "morph", TREEBANK, "--crop", "-oprivate.conllu").exit_code == 0
    assert Path("private.conllu").stat().st_mode & 0o777 == 0o600
    with TREEBANK.open() as gold:
        result = run_subprocess("treebank", "morph", "-", "--crop", "-o", TREEBANK, stdin=gold)
    assert "is also an input" in result.stderr


def test_unwritable_cache_is_reported_before_any_request(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "story.txt")
    with socket.create_server(("127.0.0.1", 0)) as server:
        options = ["--model=any", f"--endpoint=http://127.0.0.1:{server.getsockname()[1]}"]
        result = run_udgraft("project", "translate", "story.txt", "--from=fr", "--to=en", *options)
    assert_input_error(result, "translations.db: cannot be written", "--cache")


def test_out_of_memory_is_a_user_error_and_other_runtime_errors_are_not():
    with pytest.raises(RuntimeError) as error_info:
        torch.empty(2**60, dtype=torch.uint8)
    assert format_user_error(error_info.value) == format_user_error(MemoryError())
    assert "out of memory" in format_user_error(MemoryError())
    assert format_user_error(RuntimeError("shapes differ")) is None


def test_model_with_missing_or_truncated_file_is_rejected():
    Path("pipeline").rename(MODEL / "pipeline")
    for path in sorted({*MODEL.rglob("*.*")} - {MODEL / "README.md"}):
        contents = path.read_bytes()
        for corrupt_file in (truncate_to_half, Path.unlink):
            corrupt_file(path)
            assert_input_error(run_udgraft("parse", MODEL, "story.txt"), str(MODEL))
        path.write_bytes(contents)


def test_zero_filled_weights_fail_the_checksum():
    save_model(Path("new"), load_model(MODEL), [])
    assert run_udgraft("parse", "new", "story.txt").exit_code == 0
    for name in ("heads.safetensors", "encoder/model.safetensors"):
        contents = Path("new", name).read_bytes()
        assert read_model_metadata(Path("new")).checksums[name] == zlib.crc32(contents)
        Path("new", name).write_bytes(contents[:-1000] + bytes(1000))
        assert_input_error(run_udgraft("parse", "new", "story.txt"), f"{name}: corrupt")


@pytest.mark.parametrize("name", ["arc-scores.npy", "translated.conllu"])
def test_run_rejects_corrupt_stage_output(name):
    Path("run/work/br", name).write_bytes(b"")
    assert_input_error(run_udgraft(*AUGMENT), f"{name}: has been edited or corrupted")
    Path("run/work/br", name).unlink()
    Path("run/br.conllu").unlink()
    assert run_udgraft(*AUGMENT).exit_code == 0


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("run/run.json", {"format": 99, "stages": None}, "run format 99 needs a newer udgraft"),
        ("run/run.json", {"format": "1"}, "corrupt"),
        ("run/run.json", {"stages": {"br text": {}}}, "corrupt"),
        (MODEL / "udgraft.json", {"format": 2}, "model format 2 needs a newer udgraft"),
        (MODEL / "udgraft.json", {"settings": {"wings": 2}}, "wings = 2 needs a newer udgraft"),
    ],
)
def test_newer_or_corrupt_metadata_is_reported_and_preserved(name, overrides, message):
    record = read_json(Path(name)) | overrides
    Path(name).write_text(json.dumps(record))
    assert_input_error(run_udgraft(*AUGMENT), f"{name}: ", message)
    assert read_json(Path(name)) == record


def test_empty_recipe_is_rejected():
    Path("stored.toml").write_text("")
    assert_input_error(run_udgraft(*AUGMENT), "stored.toml: contains no setting")


def test_pipeline_rejects_unknown_language():
    assert_input_error(run_udgraft("pipeline", MODEL, "--lang=zzzz"), "'zzzz' is not an ISO 639")
    assert not (MODEL / "pipeline").exists()
    assert "no clitic rules for Tagalog" in run_udgraft("pipeline", MODEL, "--lang=tl").stderr
    assert run_udgraft("pipeline", MODEL, "--lang=French").stderr == ""
    assert "\tl'\t" in run_udgraft("parse", MODEL, "story.txt").stdout


def test_punkt_parses_empty_file():
    pytest.importorskip("nltk")
    Path("empty.txt").write_text("\n")
    result = run_udgraft("parse", MODEL, "empty.txt", "--segmenter=punkt")
    assert (result.exit_code, result.stdout) == (0, "")


@pytest.mark.parametrize(
    ("comment", "confidence"), [("# synthetic = graft\n", "0.12"), ("", "0.120")]
)
def test_synthetic_marks_are_removed_after_external_editing(comment, confidence):
    row = "1\tOui" + "\t_" * 7 + f"\tConfidence={confidence}|Doubtful=Yes|Gloss=yes|TeacherHead=1"
    parsed = run_udgraft("parse", MODEL, "-", stdin=f"{comment}{row}\n\n").stdout
    assert next(parse_conllu(parsed.splitlines())).rows[0].misc == "Gloss=yes"


@pytest.mark.parametrize("options", [["--links", "story.txt"], ["--layer=2"]])
def test_inapplicable_aligner_option_is_a_usage_error(options):
    result = run_udgraft("project", "trees", "story.txt", "story.txt", "--aligner=hmm", *options)
    assert result.exit_code == 2
    assert options[0].partition("=")[0] in result.stderr
