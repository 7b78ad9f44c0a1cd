"""A fixture that changes into a temporary copy of the format-1 files, and needs no training."""

import shutil
from pathlib import Path

import pytest

FORMAT_1 = Path(__file__).parent / "format-1"
MODEL = Path("run/teacher/model")
AUGMENT = ["augment", "--langs=br", "--data=data", "--recipe=stored.toml", "--ranks=1", "--out=run"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
