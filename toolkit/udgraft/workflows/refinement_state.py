"""The files that `udgraft refine` keeps for one language of a run, and its record of rounds."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from udgraft.errors import InputError
from udgraft.evaluation.cross_validation import MetricEstimate
from udgraft.io.files import compute_checksum, path_exists, write_json
from udgraft.io.versioning import read_versioned_json
from udgraft.runs.records import RunDirectory
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.languages import Language
from udgraft.treebank.review import CHECKSUM_COMMENT, compute_checksums
from udgraft.treebank.sentence import Sentence

FORMAT_VERSION = 1
REFINE_DIRECTORY = "refine"
BATCH_FILE = "to-correct.conllu"
CORRECTIONS_FILE = "corrections.conllu"


class CrossValidationResult(BaseModel):
    is_conservative: bool  # whether the folds start from the teacher, but the parser does not
    fold_count: int
    sentence_count: int
    word_count: int
    metrics: dict[str, MetricEstimate]


class RoundRecord(BaseModel):
    number: int
    key: str  # a fingerprint of the corrections, the settings and the initial models
    sentence_count: int  # checked in this round and the earlier ones
    word_count: int
    score: CrossValidationResult | None = None
    has_model: bool = False
    is_finished: bool = False


class RefinementRecord(BaseModel):
    """The contents of `state.json`."""

    format: int = FORMAT_VERSION
    rounds: list[RoundRecord] = []
    treebank_checksum: str = ""  # of the run's treebank, when it was copied
    versions: dict[str, list[str]] = {}  # the corrections that each submitted file last had
    generated: list[str] = []  # the checksums of all trees that were given to the user


@dataclass
class RefinementState:
    """A round writes only new files, in a directory of its own, and so replaces no edited one."""

    run_directory: Path
    language: Language

    @property
    def directory(self) -> Path:
        return self.run_directory / REFINE_DIRECTORY / self.language.code

    @property
    def model_directory(self) -> Path:
        return self.directory / "model"

    @property
    def originals_path(self) -> Path:
        """An unedited copy of the treebank that `augment` wrote."""
        return self.directory / "work" / f"{self.language.code}.conllu"

    @property
    def finished_rounds(self) -> list[RoundRecord]:
        return [record for record in self.record.rounds if record.is_finished]

    @cached_property
    def record(self) -> RefinementRecord:
        if not path_exists(path := self.directory / "state.json"):
            return RefinementRecord()
        return read_versioned_json(path, RefinementRecord, "refinement", FORMAT_VERSION)

    def save_record(self) -> None:
        write_json(self.directory / "state.json", self.record.model_dump())

    def get_round_directory(self, number: int) -> Path:
        return self.directory / f"round-{number}"

    def get_treebank_path(self, number: int) -> Path:
        directory = self.get_round_directory(number) if number else self.run_directory
        return directory / f"{self.language.code}.conllu"

    def get_batch_path(self, number: int) -> Path:
        return self.get_round_directory(number) / BATCH_FILE

    def read_corrections(self) -> list[Sentence]:
        """Return the checked and edited sentences of all rounds."""
        if not (rounds := self.record.rounds):
            return []
        return [*read_conllu(self.get_round_directory(rounds[-1].number) / CORRECTIONS_FILE)]

    def start_round(self, key: str, corrections: list[Sentence], checked: list[Sentence]) -> None:
        """Store the accumulated `corrections` in a new round. The caller saves the record."""
        number = 1 + max((record.number for record in self.record.rounds), default=0)
        while path_exists(self.get_round_directory(number)):
            number += 1
        write_conllu(self.get_round_directory(number) / CORRECTIONS_FILE, corrections)
        word_count = sum(len(sentence.words) for sentence in checked)
        self.record.rounds.append(
            RoundRecord(number=number, key=key, sentence_count=len(checked), word_count=word_count)
        )

    def register_generated(self, sentences: Iterable[Sentence]) -> None:
        """Add the checksums that the synthetic `sentences` had when they were generated."""
        checksums = {*self.record.generated}
        for sentence in sentences:
            if sentence.is_synthetic:
                stored = sentence.get_comment(CHECKSUM_COMMENT)
                checksums.update(stored.split() if stored else compute_checksums(sentence))
        self.record.generated = sorted(checksums)

    def copy_originals(self) -> None:
        """Copy the run's treebank, if `augment` has written it since the last copy."""
        path, stages = (
            self.get_treebank_path(0),
            RunDirectory(self.run_directory).read_record().stages,
        )
        stage = stages.get(f"{self.language.code} trees")
        checksum = stage.outputs.get(path.name, "") if stage else ""
        is_new = checksum != self.record.treebank_checksum or not path_exists(self.originals_path)
        if is_new and path_exists(path) and self._is_usable(path, checksum):
            write_conllu(self.originals_path, read_conllu(path))
            self.register_generated(read_conllu(path))
            self.record.treebank_checksum = checksum
            self.save_record()
        if not path_exists(self.originals_path):
            hint = "move any edited copy elsewhere, and run the same `udgraft augment` again"
            raise InputError(f"is missing or was edited before it was copied; {hint}", path)

    def _is_usable(self, treebank: Path, checksum: str) -> bool:
        """Return whether `treebank` is unedited, or the only copy and has all its checksums."""
        return compute_checksum(treebank) == checksum or (
            not path_exists(self.originals_path)
            and all(sentence.get_comment(CHECKSUM_COMMENT) for sentence in read_conllu(treebank))
        )
