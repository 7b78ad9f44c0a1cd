"""Scripts that run without a cluster: the Makefile, job start-up, image builds and deployment."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import pytest

from cluster.helpers import CHECKOUT, get_output, require_condition, run_command, write_script
from udgraft.data.directory import SAMPLE_DATA

LMOD = Path("/usr/share/lmod/lmod/init/bash")

# A stub image is a text file that contains its version. Version "broken" fails the self-test.
APPTAINER_STUB = """case $1 in
inspect) echo "org.opencontainers.image.version: $(<"$2")" ;;
test) ! grep -q broken "$2" ;;
--version) echo "apptainer version ${STUB_VERSION:-1.4.0}" ;;
build) cat "$(printf '%s\\n' "$@" | sed -n 's|:/mnt:ro||p')/settings.env" >"${*: -2:1}" ;;
exec) printf '%s\\n' "$@" ;;
esac"""


def test_scripts_pass_shellcheck():
    require_condition(shutil.which("shellcheck"), "needs shellcheck: `make cluster-packages`")
    patterns = ("bin/*", "slurm/*.sh", "containers/*.sh", "containers/*.env", "tests/cluster/*.sh")
    scripts = [path for pattern in patterns for path in CHECKOUT.glob(pattern)]
    get_output("shellcheck", "--external-sources", *scripts, cwd=CHECKOUT)


def test_wrapper_uses_the_configured_environment(checkout, monkeypatch):
    monkeypatch.setenv("UDGRAFT_VENV", sys.prefix)
    assert "version" in get_output(checkout / "bin/udgraft", "--version")


@pytest.mark.parametrize("script", ["experiment.sh", "submit.sh"])
def test_dry_run_submits_and_writes_nothing(checkout, tiny_recipe, monkeypatch, script):
    monkeypatch.setenv("UDGRAFT_VENV", sys.prefix)
    options = ["--dry-run", "--langs=br", "--recipe", tiny_recipe, "--data", SAMPLE_DATA]
    assert "GPU-hours" in get_output(checkout / "slurm" / script, *options, cwd=checkout)
    assert not (checkout / "out").exists()


@pytest.fixture
def make_image(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "UDGRAFT_APPTAINER", str(write_script(tmp_path / "apptainer", APPTAINER_STUB))
    )

    def write_image(version):
        path = tmp_path / f"image {version}.sif"
        path.write_text(version)
        return path

    return write_image


def test_wrapper_binds_the_directories_of_path_arguments(
    checkout, make_image, tmp_path, monkeypatch
):
    monkeypatch.setenv("UDGRAFT_IMAGE", str(make_image("1.0")))
    for name in ("the data", "the runs"):
        (tmp_path / name).mkdir()
    options = ["--data", tmp_path / "the data", f"--out={tmp_path}/the runs/new/run"]
    arguments = get_output(checkout / "bin/udgraft", "train", *options, cwd=checkout).splitlines()
    bind_paths = {
        Path(arguments[index + 1]) for index, word in enumerate(arguments) if word == "--bind"
    }
    assert bind_paths >= {checkout, tmp_path / "the data", tmp_path / "the runs"}
    assert arguments[-5:] == ["udgraft", "train", *map(str, options)]


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "the apps"


@pytest.fixture
def deploy(checkout, prefix):
    return lambda *arguments: run_command([checkout / "bin/deploy-image", prefix, *arguments])


def read_current_image(prefix):
    return (prefix / "current/udgraft.sif").read_text()


def test_deploy_installs_switches_and_rolls_back_versions(deploy, prefix, make_image):
    for version in ("1.0", "1.1"):
        assert deploy("install", make_image(version)).returncode == 0
        assert read_current_image(prefix) == version
    assert deploy("install", make_image("2.0"), "--no-switch").returncode == 0
    assert deploy("list").stdout == "1.0\n1.1  current\n2.0\n"
    checksum = (prefix / "current/udgraft.sif.sha256").read_text()
    assert checksum.startswith(hashlib.sha256(b"1.1").hexdigest())

    assert deploy("switch", "2.0").returncode == 0
    assert read_current_image(prefix) == "2.0"
    for version in ("1.1", "1.0"):
        assert deploy("rollback").returncode == 0
        assert read_current_image(prefix) == version
    assert "lists no previous version" in deploy("rollback").stderr


def test_default_module_follows_a_rollback(deploy, prefix, make_image, tmp_path):
    require_condition(LMOD.exists(), "needs Lmod: `make cluster-packages`")

    def get_module_image(module):
        script = 'source "$1" && module use "$2" && module load "$3" && udgraft --version'
        shell_arguments = ["bash", LMOD, prefix / "modulefiles", module]
        environment = os.environ | {"HOME": str(tmp_path)}
        arguments = get_output("bash", "-c", script, *shell_arguments, env=environment).splitlines()
        return Path(arguments[-3]).read_text()

    deploy("install", make_image("1.0"))
    deploy("install", make_image("1.1"))
    assert get_module_image("udgraft") == "1.1"
    deploy("rollback")
    assert (get_module_image("udgraft"), get_module_image("udgraft/1.1")) == ("1.0", "1.1")


def test_invalid_image_never_becomes_current(deploy, prefix, make_image):
    def assert_rejected(message, *arguments):
        result = deploy(*arguments)
        assert result.returncode == 1
        assert message in result.stderr
        assert read_current_image(prefix) == "1.1"

    deploy("install", make_image("1.0"))
    deploy("install", make_image("1.1"))
    assert_rejected("failed its self-test", "install", make_image("broken"))
    assert_rejected(
        "installed with a different checksum", "install", make_image("2"), "--version", "1.1"
    )
    assert_rejected("not a valid version name", "install", make_image("2"), "--version", "../2")
    assert_rejected("not installed", "switch", "2")

    truncated = make_image("3")
    Path(f"{truncated}.sha256").write_text(hashlib.sha256(b"3.0").hexdigest())
    assert_rejected("does not match", "install", truncated)

    old = prefix / "versions/1.0/udgraft.sif"
    old.chmod(0o644)
    old.write_text("corrupt")
    assert_rejected("no longer matches its checksum", "rollback")
    assert deploy("list").stdout == "1.0  DAMAGED\n1.1  current\n"


@pytest.mark.parametrize("value", ["cost$5", "$(shell touch expanded) 'a' \"b\" #c"])
def test_make_passes_every_variable_literally(tmp_path, value):
    venv = tmp_path / "venv $1"
    write_script(venv / "bin/udgraft", 'printf "%s\\n" "$@" "$BASE"')
    (venv / ".installed").touch()
    names = ["LANGS", "MODEL", "DATA", "OUT", "METHOD", "SENTENCES", "RANKS", "RECIPE", "BASE"]
    assignments = [f"VENV={venv}", *(f"{name}={value}" for name in names)]
    output = get_output("make", "--silent", "augment", *assignments, cwd=CHECKOUT)
    assert output.splitlines().count(value) == len(names)


@pytest.fixture
def job_environment(checkout, tmp_path):
    """Return the variables of an array's last element, with stubs for srun and udgraft."""
    write_script(tmp_path / "bin/srun", 'shift 5; exec "$@"')
    write_script(tmp_path / "bin/udgraft", 'echo "$* $SINGULARITY_BIND"')
    (tmp_path / "data/ud").mkdir(parents=True)
    slurm = {"JOB_ID": 7, "ARRAY_JOB_ID": 7, "ARRAY_TASK_ID": 1}
    slurm |= {"JOB_NODELIST": "n1", "STEP_ID": 0, "NODEID": 0}
    return os.environ | {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "UDGRAFT_VENV": str(tmp_path),
        "UDGRAFT_SCRATCH": str(tmp_path / "scratch"),
        "SQUEUE_PARTITION": "other",
        **{f"SLURM_{name}": str(value) for name, value in slurm.items()},
    }


@pytest.mark.parametrize("suffix", [" run data data a b", ""], ids=["22.05", "23.02 and later"])
def test_last_array_element_locates_its_checkout(checkout, tmp_path, job_environment, suffix):
    line = f"{checkout}/slurm/stage.sh{suffix}"
    write_script(
        tmp_path / "bin/squeue", f'[[ $SQUEUE_PARTITION ]] || printf "%s\\n" "{line}"{{,}}'
    )
    script = shutil.copy(checkout / "slurm/stage.sh", tmp_path / "slurm_script")
    output = get_output(script, "run", "data", "data", "a", "b", env=job_environment, cwd=tmp_path)
    assert output == f"stage run b {tmp_path}/scratch/udgraft-{os.getuid()}"


@pytest.mark.parametrize(
    ("capability", "flavours", "expected"),
    [
        ("7.0", ["gpu", "cuda13"], "udgraft-gpu.sif"),
        ("9.0", ["cuda13"], "udgraft-cuda13.sif"),
        ("10.0", ["gpu", "cuda13"], "udgraft-cuda13.sif"),
        ("12.0", ["gpu"], ".venv"),
    ],
)
def test_default_runtime_supports_the_gpu(
    checkout, tmp_path, make_image, monkeypatch, capability, flavours, expected
):
    write_script(tmp_path / "bin/nvidia-smi", f"echo {capability}; echo {capability}")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    write_script(checkout / ".venv/bin/udgraft", "")
    (checkout / ".venv/.installed").touch()
    (checkout / "build/images").mkdir(parents=True)
    for flavour in flavours:
        shutil.copy(make_image("1.0"), checkout / f"build/images/udgraft-{flavour}.sif")
    script = 'source slurm/options.sh && select_runtime && echo "$image$venv"'
    assert Path(get_output("bash", "-c", script, cwd=checkout)).name == expected


@pytest.mark.usefixtures("make_image")
def test_image_build_receives_pin_overrides(tmp_path, monkeypatch):
    monkeypatch.setenv("UDGRAFT_CACHE", str(tmp_path))
    monkeypatch.setenv("UDGRAFT_CUDA_VERSION", "13.0")
    settings_path = get_output(CHECKOUT / "containers/build-image.sh", "cuda13", tmp_path)
    script = 'flavour=cuda13; source "$0"; source "$1"; echo $CUDA_VERSION $CUDA_ARCHITECTURES'
    monkeypatch.delenv("UDGRAFT_CUDA_VERSION")
    pins = get_output("bash", "-c", script, settings_path, CHECKOUT / "containers/pins.env")
    assert pins == "13.0 75,80,90,100,120"


@pytest.mark.usefixtures("make_image")
@pytest.mark.parametrize(
    ("flavour", "version", "minimum"), [("cpu", "1.1.9", "1.2.0"), ("base", "1.3.6", "1.4.0")]
)
def test_image_build_rejects_an_old_apptainer(tmp_path, monkeypatch, flavour, version, minimum):
    monkeypatch.setenv("STUB_VERSION", version)
    result = run_command([CHECKOUT / "containers/build-image.sh", flavour, tmp_path])
    assert result.returncode == 1
    assert f"requires Apptainer {minimum} or later" in result.stderr
