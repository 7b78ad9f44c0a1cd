"""Check an image's torch and Horovod builds, and train a parser on two Horovod ranks."""

import os
import site
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import horovod.torch as horovod
import torch
from transformers import BertConfig, BertModel, BertTokenizer, logging

from udgraft.data.directory import SAMPLE_DATA
from udgraft.distributed.launch import build_local_mpi_environment

CUDA_ARCHITECTURES_FILE = Path("/opt/udgraft/cuda-architectures.txt")
SETTINGS = ["machine.backend=horovod", "model.layers=1", "training.epochs=1"]


def check_condition(condition: object, description: str) -> None:
    if not condition:
        sys.exit(f"FAILED  {description}")
    print(f"ok      {description}", flush=True)


def check_builds(flavour: str) -> None:
    check_condition(
        not (site.ENABLE_USER_SITE or os.getenv("PYTHONPATH")),
        "the host's Python packages are not visible",
    )
    check_condition(horovod.mpi_built(), f"Horovod loads with torch {torch.__version__} and MPI")
    if flavour != "cpu":
        # torch.cuda.get_arch_list() is empty on a machine without a GPU.
        compiled_names = (torch._C._cuda_getArchFlags() or "").split()
        for capability in CUDA_ARCHITECTURES_FILE.read_text().strip().split(","):
            check_condition(
                f"sm_{capability}" in compiled_names, f"torch has kernels for sm_{capability}"
            )
        check_condition(horovod.cuda_built() and horovod.nccl_built(), "Horovod has CUDA and NCCL")


def check_training(directory: Path) -> None:
    logging.disable_progress_bar()
    encoder = directory / "encoder"
    subwords = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    BertTokenizer(vocab={subword: index for index, subword in enumerate(subwords)}).save_pretrained(
        encoder
    )
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = BertConfig(vocab_size=len(subwords), num_hidden_layers=1, **shape)
    BertModel(config).save_pretrained(encoder)

    environment = build_local_mpi_environment()
    environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    environment |= {"NUMBA_CACHE_DIR": str(directory / "numba")}
    options = [f"--set={setting}" for setting in [*SETTINGS, f"model.encoder={encoder}"]]
    options += ["--set=training.frozen_layers=0", f"--data={SAMPLE_DATA}", f"--out={directory}/run"]
    training = subprocess.run(
        ["mpiexec", "-n", "2", "udgraft", "train", "--recipe=sample", *options],
        env=environment,
        stdin=subprocess.DEVNULL,
    )
    check_condition(training.returncode == 0, "two Horovod ranks train a model")
    parsing = subprocess.run(
        ["udgraft", "parse", directory / "run/model", "-"],
        env=environment,
        input="It parses.",
        stdout=subprocess.PIPE,
        text=True,
    )
    check_condition("\troot\t" in parsing.stdout, "the model parses")


if __name__ == "__main__":
    check_builds(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        check_training(Path(scratch))
