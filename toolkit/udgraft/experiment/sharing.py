"""Reuse of the finished stages of the user's other experiments in the same parent directory."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from udgraft.experiment.plan import DONE_FILE, STAGES_DIRECTORY
from udgraft.io.files import link_or_copy_file, path_exists, write_atomically
from udgraft.runs.records import CHECKPOINT_DIRECTORY
from udgraft.workflows.graph import PlannedStage

# It has an empty file for each stage that the run ever had. Deleting a stage then repeats it.
HISTORY_DIRECTORY = ".stage-history"

_ignore_transient_files = shutil.ignore_patterns(".claim*", CHECKPOINT_DIRECTORY)


def find_shared_stage(planned: PlannedStage, needs: Mapping[str, Path]) -> Path | None:
    """Return a sibling run's directory with the results of `planned`, unless this run began it.

    `needs` maps the key hash of each stage that it depends on to that stage's directory.
    """
    run_directory = planned.directory.parents[1]
    if any(map(path_exists, (planned.directory, run_directory / HISTORY_DIRECTORY / planned.name))):
        return None
    for directory in sorted(
        run_directory.parent.glob(f"*/{STAGES_DIRECTORY}/*-{planned.key_hash}")
    ):
        with suppress(OSError):  # Another run may be unfinished or unreadable.
            if _is_intact(planned, directory) and _has_same_needs(directory, needs):
                return directory
    return None


def link_shared_stage(source: Path, planned: PlannedStage) -> None:
    with write_atomically(planned.directory) as temporary:
        shutil.copytree(
            source, temporary, ignore=_ignore_transient_files, copy_function=link_or_copy_file
        )
    record_stage_history(planned)


def record_stage_history(planned: PlannedStage) -> None:
    directory = planned.directory.parents[1] / HISTORY_DIRECTORY
    directory.mkdir(exist_ok=True)
    (directory / planned.name).touch()


def _is_intact(planned: PlannedStage, directory: Path) -> bool:
    """Return whether this user finished the stage, and no output was modified or deleted since."""
    done = (directory / DONE_FILE).stat()
    outputs = planned.load_stage().get_outputs(directory)
    ignored = _ignore_transient_files(directory, os.listdir(directory))  # noqa: PTH208
    entries = [entry for entry in directory.iterdir() if entry.name not in ignored]
    # Deleting a file updates the modification time of its directory.
    paths = (path for entry in entries for path in (entry, *entry.rglob("*")))
    return (
        done.st_uid == directory.stat().st_uid == os.getuid()
        and all(map(path_exists, outputs))
        and all(path.stat().st_mtime_ns <= done.st_mtime_ns for path in paths)
    )


def _has_same_needs(directory: Path, needs: Mapping[str, Path]) -> bool:
    """Return whether both runs have the same execution of each dependency.

    On other hardware, equal settings give another model, whose scores would not match.
    """

    def read_identity(path: Path) -> tuple[int, bytes]:
        return path.stat().st_mtime_ns, path.read_bytes()

    return all(
        read_identity(need / DONE_FILE)
        in map(read_identity, directory.parent.glob(f"*-{key_hash}/{DONE_FILE}"))
        for key_hash, need in needs.items()
    )
