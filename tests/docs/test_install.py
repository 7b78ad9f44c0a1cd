import os
import re
import subprocess
import tomllib

import pytest

from manual import DOCS, ROOT, read_prose
from support import BIN_DIRECTORY, run_udgraft

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PACKAGE = ROOT / "toolkit" / "udgraft"


def test_version_matches_latest_changelog_entry():
    version = re.search(r"^## ([\d.]+)", read_prose(ROOT / "CHANGELOG.md"), re.MULTILINE)[1]
    assert run_udgraft("--version").stdout.split()[-1] == version


def test_package_data_covers_all_data_files():
    patterns = PROJECT["tool"]["setuptools"]["package-data"]["udgraft"]
    packaged_files = {path for pattern in patterns for path in PACKAGE.glob(pattern)}
    files = {path for path in PACKAGE.rglob("[!.]*") if path.is_file()}
    data = {path for path in files if path.suffix != ".py" and "__pycache__" not in path.parts}
    assert data <= packaged_files


def test_install_page_lists_all_extras():
    listed = re.findall(r"^\| `(\w+)` \|", read_prose(DOCS / "install.md"), re.MULTILINE)
    assert {*listed, "dev"} == {*PROJECT["project"]["optional-dependencies"]}


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("tr", ["train", "treebank"]),
        ("treebank sp", ["split"]),
        ("augment --la", ["--langs"]),
        ("augment --method g", ["graft"]),
    ],
)
def test_documented_bash_completion_works(prefix, expected):
    line = re.search(r"`~/.bashrc` \| `(.*)`", read_prose(DOCS / "install.md"))[1]
    script = f"""{line}
        COMP_WORDS=(udgraft {prefix}) COMP_CWORD={len(prefix.split())}
        _udgraft_completion udgraft
        echo "${{COMPREPLY[@]}}"
    """
    path = {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script], env=os.environ | path, text=True)
    assert output.split() == expected
