"""Helpers that tests in several directories share."""

import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner
from safetensors.numpy import load_file

from udgraft.cli.main import main
from udgraft.distributed.launch import find_mpiexec
from udgraft.treebank.sentence import Row, Sentence

INPUTS = Path(__file__).parent / "inputs"
BIN_DIRECTORY = Path(sys.executable).parent
NO_DROPOUT = {
    f"dropout__{name}": 0 for name in ("input_mask", "encoder", "layer", "layer_output", "parser")
}


def run_udgraft(*arguments, stdin=None):
    """Run the CLI in this process. An exception that would print a traceback fails the test."""
    return CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)


def make_sentence(text, heads=None):
    forms = text.split()
    rows = [Row(str(word_id), form) for word_id, form in enumerate(forms, 1)]
    for row, head in zip(rows, heads or [], strict=False):
        row.head = head
    return Sentence(rows)


def assert_valid_ud(*paths):
    """Assert that each file in `paths` passes the official UD validator at level 2."""
    for path in paths:
        command = [BIN_DIRECTORY / "udvalidate", "--lang", "ud", "--level", "2", path]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def build_udgraft_command(*arguments, ranks=1):
    """Return the argument list that runs the CLI in a subprocess, under mpiexec if `ranks` > 1."""
    launcher = [find_mpiexec(), "-n", str(ranks)] if ranks > 1 else []
    return [*launcher, sys.executable, "-m", "udgraft", *map(str, arguments)]


def build_set_options(**values):
    """Return a `--set` option for each of `values`. `__` in a key is replaced with a dot."""
    return [f"--set={key.replace('__', '.')}={value}" for key, value in values.items()]


def load_weights(model):
    """Return the tensors of `model` by `file/name`. The shards of an encoder count as one file."""
    return {
        f"{'model.safetensors' if path.name.startswith('model-') else path.name}/{name}": tensor
        for path in model.rglob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def compute_max_weight_difference(model, other):
    first, second = load_weights(model), load_weights(other)
    assert first.keys() == second.keys()
    return max(abs(first[name] - second[name]).max() for name in first)


def assert_input_error(result, *phrases):
    """Assert that `result` has exit code 1 and a one-line error that contains all `phrases`."""
    assert result.exit_code == 1, result.output
    message = result.stderr.splitlines()[-1]
    assert message.startswith("Error: ")
    for phrase in phrases:
        assert phrase in message, message
