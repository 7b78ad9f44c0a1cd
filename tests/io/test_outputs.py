import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from udgraft.errors import InputError
from udgraft.io import files
from udgraft.io.files import compute_checksum, write_atomically, write_text
from udgraft.io.outputs import guard_output


def write_output(path, contents, *, concurrent_edit=None, **options):
    with guard_output(path, **options):
        if concurrent_edit:
            path.write_text(concurrent_edit)
        with write_text(path) as text:
            text.write(contents)


def write_directory(path, contents, **options):
    with (
        guard_output(path, **options),
        write_atomically(path) as temporary_path,
        write_text(temporary_path / "nested/weights") as text,
    ):
        text.write(contents)


@pytest.fixture
def output(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project/story.conllu"


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_unmodified_output_is_replaced_after_relocation(output, tmp_path, relocate):
    write_output(output, "first")
    write_output(output, "second")
    relocate(output.parent, tmp_path / "relocated")
    write_output(tmp_path / "relocated" / output.name, "third")
    assert (tmp_path / "relocated" / output.name).read_text() == "third"


@pytest.mark.parametrize(("is_recorded", "reason"), [(True, "modified"), (False, "not written")])
def test_user_file_is_rejected_on_entry_unless_overwrite_is_set(output, is_recorded, reason):
    if is_recorded:
        write_output(output, "parsed")
    output.write_text("edited")
    with pytest.raises(InputError, match=f"{reason}.*--overwrite"), guard_output(output):
        pytest.fail("the block must not run")
    assert output.read_text() == "edited"
    write_output(output, "replaced", overwrite=True)
    write_output(output, "replaced again")
    output.write_text("edited")
    with pytest.raises(InputError, match="modified"):
        write_output(output, "parsed")


@pytest.mark.parametrize("is_first_run", [True, False])
def test_edit_during_the_command_keeps_both_versions(output, is_first_run):
    if not is_first_run:
        write_output(output, "first")
    with pytest.raises(InputError, match="modified while the command ran"):
        write_output(output, "second", concurrent_edit="edited")
    assert output.read_text() == "edited"
    assert next(output.parent.glob("new-*")).read_text() == "second"


def test_edit_between_write_and_exit_is_not_recorded(output):
    with guard_output(output):
        with write_text(output) as text:
            text.write("parsed")
        output.write_text("edited")
    with pytest.raises(InputError, match="modified"):
        write_output(output, "parsed")


def test_crash_between_record_and_rename_keeps_the_output_replaceable(output, monkeypatch):
    write_output(output, "first")
    replace_path = files._replace_path

    def replace_only_record(temporary_path, path):
        if path == output:
            raise KeyboardInterrupt
        replace_path(temporary_path, path)

    with monkeypatch.context() as patch:
        patch.setattr(files, "_replace_path", replace_only_record)
        with pytest.raises(KeyboardInterrupt):
            write_output(output, "second")
    write_output(output, "third")
    assert output.read_text() == "third"


def test_empty_files_devices_and_pipes_need_no_overwrite(output, capfd):
    output.touch()
    write_output(output, "parsed")
    os.mkfifo(pipe := output.with_name("pipe"))
    with ThreadPoolExecutor() as executor:
        piped_text = executor.submit(pipe.read_text)
        write_output(pipe, "piped")
    write_output(Path(os.devnull), "discarded")
    os.write(1, b"existing ")
    write_output(Path("/dev/stdout"), "appended")
    assert (output.read_text(), piped_text.result()) == ("parsed", "piped")
    assert capfd.readouterr().out == "existing appended"


def test_symbolic_link_is_checked_at_its_target(output, tmp_path):
    (tmp_path / "link").symlink_to(output)
    write_output(tmp_path / "link", "first")
    write_output(output, "second")
    output.write_text("edited")
    with pytest.raises(InputError, match="modified"):
        write_output(tmp_path / "link", "third")


def test_overwrite_never_replaces_an_input(output):
    output.write_text("gold")
    with pytest.raises(InputError, match="is also an input"):
        write_output(output, "parsed", overwrite=True, inputs=[output])
    with pytest.raises(InputError, match="contains the input"):
        write_directory(output.parent, "weights", overwrite=True, inputs=[output])


def test_unwritable_output_is_rejected_on_entry(output):
    output.write_text("a file")
    with pytest.raises(InputError, match="is not a directory"), guard_output(output / "child"):
        pytest.fail("the block must not run")


def test_concurrent_jobs_share_a_directory(tmp_path):
    paths = [tmp_path / f"{index}.conllu" for index in range(8)]
    for contents in ("first", "second"):
        with ThreadPoolExecutor(8) as executor:
            list(executor.map(write_output, paths, [contents] * 8))
    assert {path.read_text() for path in paths} == {"second"}


def test_record_does_not_change_the_directory_checksum(output):
    output.write_text("parsed")
    expected_checksum = compute_checksum(output.parent)
    write_output(output, "parsed", overwrite=True)
    assert compute_checksum(output.parent) == expected_checksum


@pytest.mark.parametrize("name", ["nested/weights", "notes.txt"])
def test_directory_is_replaced_until_a_file_is_modified_or_added(tmp_path, name):
    write_directory(tmp_path / "model", "first")
    directory = (tmp_path / "model").rename(tmp_path / "moved")
    write_directory(directory, "second")
    (directory / name).write_text("edited")
    with pytest.raises(InputError, match=f"{name}: was modified"):
        write_directory(directory, "third")


def test_files_written_into_a_guarded_directory_are_recorded(tmp_path):
    for contents in ("first", "second"):
        with guard_output(tmp_path / "split"):
            for name in ("train", "dev"):
                with write_text(tmp_path / "split" / name) as text:
                    text.write(contents + name)
    assert (tmp_path / "split/dev").read_text() == "seconddev"
