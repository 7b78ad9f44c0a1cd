import gzip
import random

import pytest

from udgraft.errors import InputError
from udgraft.io.files import MAX_LINE_CHARACTERS, read_lines, write_atomically, write_text


def test_failed_write_keeps_the_old_file_and_no_temporary_file(tmp_path):
    def write_and_fail():
        with write_text(tmp_path / "a.txt") as text:
            text.write("new")
            raise KeyboardInterrupt

    (tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_and_fail()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_directory_is_replaced_atomically(tmp_path):
    for name in ("first", "second"):
        with write_atomically(tmp_path / "model") as temporary_path:
            temporary_path.mkdir()
            (temporary_path / name).touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "second"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("truncated.gz", gzip.compress(b"line\n" * 1000)[:-12], "cannot be decompressed"),
        ("long.txt", b"a\n" + b"x" * (MAX_LINE_CHARACTERS + 1), "line 2: the line is longer"),
        ("utf16.txt", "text".encode("utf-16"), "line 1: byte 0xFF is not valid UTF-8"),
    ],
    ids=["truncated", "long", "utf-16"],
)
def test_read_error_reports_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_lines(tmp_path / name))


@pytest.mark.parametrize("block_size", [1, 2, 3, 7, 100])
def test_block_size_changes_no_line_or_error_location(tmp_path, monkeypatch, block_size):
    monkeypatch.setattr("udgraft.io.files._BLOCK_CHARACTERS", block_size)
    content = "".join(random.Random(0).choices("aé\r\n\x0c\u2028", k=300)).encode() + b"\n"
    (tmp_path / "text").write_bytes(content + b"caf\xe9\n")
    expected, lines = [*map(bytes.decode, content.splitlines(keepends=True))], []
    with pytest.raises(InputError, match=f"line {len(expected) + 1}: byte 0xE9"):
        lines.extend(read_lines(tmp_path / "text"))
    assert lines == expected
