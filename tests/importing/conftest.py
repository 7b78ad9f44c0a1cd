import json
from typing import NamedTuple

import pytest

from support import run_udgraft


class Imported(NamedTuple):
    result: object
    lines: list[str]
    pairs: list[tuple[str, str, str]]  # text, language code, translation
    entries: list[tuple[str, str, str]]


@pytest.fixture
def run_import(tmp_path):
    """Return a function that imports paths and (name, contents) pairs, and reads `data/` back."""

    def read_lines(path):
        return path.read_text("utf-8").splitlines()

    def run(*arguments, lang="mt"):
        command, data = ["import", "--lang", lang, "--data", tmp_path / "data"], tmp_path / "data"
        for argument in arguments:
            if isinstance(argument, tuple):
                name, contents = argument
                argument = tmp_path / name
                argument.write_bytes(contents.encode() if isinstance(contents, str) else contents)
            command.append(argument)
        result = run_udgraft(*command)
        pairs = [
            (text, path.name.split(".")[1], translation)
            for target in sorted(data.glob(f"parallel/*.{lang}.txt"))
            for path in sorted(data.glob(f"parallel/{target.name.split('.')[0]}.*"))
            for text, translation in zip(read_lines(target), read_lines(path), strict=True)
            if path != target and translation
        ]
        word_lists = (json.loads(path.read_bytes()) for path in sorted(data.glob("lexicon/*")))
        return Imported(
            result,
            [line for path in sorted(data.glob("raw/*")) for line in read_lines(path)],
            pairs,
            [tuple(entry) for word_list in word_lists for entry in word_list["entries"]],
        )

    return run
