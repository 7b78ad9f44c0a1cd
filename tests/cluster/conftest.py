import os
import shutil
import sys

import pytest

from cluster.helpers import CHECKOUT, get_output, require_condition
from udgraft.data.directory import SAMPLE_DATA

# Open MPI rejects root and more ranks than cores, and busy-waits by default.
os.environ.update(
    OMPI_ALLOW_RUN_AS_ROOT="1",
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
    OMPI_MCA_rmaps_base_oversubscribe="1",
    OMPI_MCA_hwloc_base_binding_policy="none",
    OMPI_MCA_mpi_yield_when_idle="1",
)


@pytest.fixture(autouse=True)
def _clear_site_settings(monkeypatch):
    for name in [*os.environ]:
        if name.startswith(("UDGRAFT_", "SBATCH_")) and not name.startswith("UDGRAFT_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture
def checkout(tmp_path):
    """Return a copy of the scripts, in a path with spaces, with empty site settings."""
    directory = tmp_path / "a checkout"
    for name in ("bin", "slurm"):
        shutil.copytree(CHECKOUT / name, directory / name)
    return directory


@pytest.fixture
def slurm():
    """Require the private test cluster, and cancel its jobs after the test."""
    reason = "needs root and SLURM: `make cluster-packages`, `make test-cluster`"
    require_condition("UDGRAFT_TEST_SLURM" in os.environ, reason)
    yield
    get_output("scancel", "--user=root")


@pytest.fixture
def runs_directory(slurm, checkout, tmp_path, monkeypatch):
    """Configure jobs to use this environment and the sample data; return the runs directory."""
    data = shutil.copytree(SAMPLE_DATA, tmp_path / "the data")
    monkeypatch.setenv("UDGRAFT_VENV", sys.prefix)
    monkeypatch.setenv("UDGRAFT_DATA", str(data))
    monkeypatch.setenv("UDGRAFT_RUNS", str(tmp_path / "the runs"))
    monkeypatch.setenv("UDGRAFT_SCRATCH", str(tmp_path.parent / "node scratch"))
    monkeypatch.setenv("UDGRAFT_GPU", "no")
    monkeypatch.setenv("UDGRAFT_DOCTOR", "no")
    return tmp_path / "the runs"
