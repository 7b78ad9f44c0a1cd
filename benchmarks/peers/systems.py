"""Install, run and time the parsers, each in a subprocess on all available cores."""

import os
import resource
import subprocess
import sys
import time
import venv
from importlib.metadata import version
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
CORE_COUNT = len(os.sched_getaffinity(0))
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": str(CORE_COUNT),
    "MKL_NUM_THREADS": str(CORE_COUNT),
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",  # Timings must exclude network requests.
}
# Like udgraft, the peers keep freed memory. They also keep the 370 MB gradient of the embeddings,
# which is past the largest MALLOC_MMAP_THRESHOLD_.
ALLOCATOR_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}
# hopsparser needs torch.jit.script, and Stanza saves in a format that torch 2.16 refuses to load.
OLDER_TORCH = {"hopsparser": "2.14.1", "stanza": "2.14.1"}


def time_command(command, log, environment):
    """Run `command`, and return its wall-clock and CPU seconds, including start-up."""
    log.parent.mkdir(parents=True, exist_ok=True)
    print(f"Running; see {log}", file=sys.stderr)
    before, start_time = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    with log.open("w") as stream:
        result = subprocess.run(
            [*map(str, command)], env=environment, stdout=stream, stderr=stream, check=False
        )
    wall_seconds, after = (
        time.perf_counter() - start_time,
        resource.getrusage(resource.RUSAGE_CHILDREN),
    )
    if result.returncode:
        sys.exit(f"The command failed; see {log}")
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {"cores": CORE_COUNT, "wall": wall_seconds, "cpu": cpu_seconds}


class Peer:
    """A third-party parser. A name such as `supar+bf16` runs it under torch's autocast."""

    def __init__(self, name, scratch):
        self.name, self.directory = name, scratch / name
        self._program, _, precision = name.partition("+")
        self.precisions, self._venv_directory = (
            (precision or "fp32",),
            scratch / self._program / "venv",
        )

    def train_model(self, treebank, run_directory, epochs):
        return self._run_command(
            ["train", treebank, run_directory / "model", epochs], run_directory / "train.log"
        )

    def parse_file(self, run_directory, source, output, precision):
        return self._run_command(
            ["parse", run_directory / "model", source, output], output.with_suffix(".log")
        )

    def _run_command(self, arguments, log):
        command = [
            self._prepare_python(),
            SCRIPT_DIRECTORY / f"run_{self._program}.py",
            *self.precisions,
            *arguments,
        ]
        return time_command(command, log, ENVIRONMENT | ALLOCATOR_ENVIRONMENT)

    def _prepare_python(self):
        """Create the peer's virtual environment if it is missing, and return its interpreter."""
        venv_directory, requirements = (
            self._venv_directory,
            SCRIPT_DIRECTORY / f"requirements-{self._program}.txt",
        )
        python, installed = venv_directory / "bin/python", venv_directory / "installed"
        if not installed.exists():
            venv.create(venv_directory, with_pip=True, symlinks=True)
            install = [python, "-m", "pip", "install", "--quiet"]
            torch = OLDER_TORCH.get(self._program, version("torch").partition("+")[0])
            subprocess.run([*install, f"torch=={torch}"], check=True)
            subprocess.run([*install, "--no-deps", "-r", requirements], check=True)
            installed.touch()
        return python


class Udgraft:
    precisions = ("fp32", "auto", "int8")

    def __init__(self, scratch, settings):
        self.name, self.directory, self.settings = "udgraft", scratch / "udgraft", settings

    def train_model(self, treebank, run_directory, epochs):
        """Train on the whole of `treebank`, without neighbour languages or encoder adaptation."""
        command = ["train", "--recipe", "supervised", "--train", treebank, "--out", run_directory]
        for setting in (f"training.epochs={epochs}", "machine.checkpoint_minutes=600"):
            command += ["--set", setting]
        for setting in self.settings:
            command += ["--set", setting]
        return self._run_command(command, run_directory.with_suffix(".log"))

    def parse_file(self, run_directory, source, output, precision):
        command = ["parse", run_directory / "model", source, "-o", output, "--precision", precision]
        return self._run_command(command, output.with_suffix(".log"))

    def _run_command(self, arguments, log):
        return time_command([sys.executable, "-m", "udgraft", *arguments], log, ENVIRONMENT)
