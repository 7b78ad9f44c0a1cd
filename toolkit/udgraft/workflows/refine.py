"""`udgraft refine`: accepting corrected trees into a run of `augment`, and writing batches."""

import random
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from udgraft.errors import InputError
from udgraft.io.files import compute_fingerprint, path_exists
from udgraft.io.logging import format_count, log_warning, logger
from udgraft.io.outputs import guard_output
from udgraft.parser.metadata import METADATA_FILE
from udgraft.runs.recipe import Recipe
from udgraft.runs.records import RunDirectory
from udgraft.treebank.catalogue import get_language_code
from udgraft.treebank.conllu import format_sentence, read_conllu, write_conllu
from udgraft.treebank.corrections import (
    SentenceIndex,
    compute_version_key,
    extract_corrections,
    merge_corrections,
)
from udgraft.treebank.files import compute_sentence_id
from udgraft.treebank.languages import Language
from udgraft.treebank.review import is_checked
from udgraft.treebank.sampling import sample_words
from udgraft.treebank.sentence import Sentence
from udgraft.workflows.augment import AugmentationPlan
from udgraft.workflows.graph import PLAN_FILE, Stage, StageGraph, read_stage_plan, select_settings
from udgraft.workflows.refinement_state import RefinementState

DEFAULT_BATCH_WORDS = 1000


@dataclass
class AugmentationRun:
    """A run of `augment`, which may have been moved, or started in another working directory."""

    directory: Path
    plan: AugmentationPlan

    @classmethod
    def load(cls, directory: Path) -> AugmentationRun:
        if (command := RunDirectory(directory).read_record().command) != "augment":
            owner = f", but of `udgraft {command}`" if command else ""
            raise InputError(f"is not a run directory of `udgraft augment`{owner}", directory)
        if not path_exists(directory / PLAN_FILE):
            message = f"has no {PLAN_FILE}; run the same `udgraft augment` again, which adds it"
            raise InputError(message, directory)
        return cls(directory, read_stage_plan(directory, AugmentationPlan))

    def create_states(self) -> list[RefinementState]:
        return [RefinementState(self.directory, language) for language, _ in self.plan.languages]

    def resolve_path(self, path: Path) -> Path:
        """Return the current location of a `path` that is stored in the plan."""
        base, planned = self.plan.working_directory or Path(), self.plan.run_directory
        if planned and (base / path).is_relative_to(base / planned):
            return self.directory / (base / path).relative_to(base / planned)
        return base / path if path_exists(base / path) else path

    def get_stage[S: Stage](self, stage_type: type[S], language: Language) -> S:
        stages = (planned for planned in self.plan.stages if planned.kind == stage_type.kind)
        fields = next(each.fields for each in stages if each.fields["language"] == language.code)
        return stage_type.model_validate(fields)

    def find_student(self) -> Path | None:
        """Return the student's model directory, or None if its training has not finished."""
        student = self.plan.student and self.resolve_path(self.plan.student)
        return student if student and path_exists(student / METADATA_FILE) else None


def write_first_batches(graph: StageGraph, plan: AugmentationPlan) -> list[Path]:
    """Write the first sentences to correct in each language that has had no round yet."""
    states = AugmentationRun(graph.run_directory, plan).create_states()
    for state in states:
        state.copy_originals()
    return [write_first_batch(state) for state in states if not state.record.rounds]


def write_first_batch(state: RefinementState, word_count: int | None = None) -> Path:
    """Write the first sentences to correct, unless a user has edited them, and return the path."""
    path, pool = state.get_batch_path(0), [*read_conllu(state.originals_path)]
    with suppress(InputError), guard_output(path):
        write_batch(state, 0, pool, word_count)
    return path


def write_batch(
    state: RefinementState, number: int, pool: Sequence[Sentence], word_count: int | None
) -> None:
    """Write a random sample of `pool` to correct after round `number`, unless it is empty.

    Ranking by uncertainty and word coverage trains no better a parser, and would bias its score.
    """
    if batch := sample_words(pool, word_count or DEFAULT_BATCH_WORDS, random.Random(number)):
        write_conllu(state.get_batch_path(number), batch)


def accept_corrections(
    run: AugmentationRun,
    states: Sequence[RefinementState],
    paths: Sequence[Path],
    recipe: Recipe,
    checked_count: int | None = None,
) -> None:
    """Validate all `paths`, then start a round for each language whose corrections change.

    The first `checked_count` sentences of each file are checked, even if unchanged.
    """
    stored = [state.read_corrections() for state in states]
    originals = [[*read_conllu(state.originals_path)] for state in states]
    submissions: list[dict[Path, list[Sentence]]] = [{} for _ in states]
    for path in paths:
        sentences = [*read_conllu(path, lenient=True)]
        checked_lines = None
        if checked_count is not None:
            checked_lines = {sentence.line for sentence in sentences[:checked_count]}
        for index, group in _group_by_language(sentences, path, states, originals).items():
            known = {compute_sentence_id(each): each for each in originals[index] + stored[index]}
            submissions[index][path] = extract_corrections(
                group,
                known,
                {*states[index].record.generated},
                checked_lines,
                recipe.data.custom_labels,
            )
        corrections = [s for files in submissions for s in files.get(path, [])]
        _log_status_counts(path, len(sentences), corrections)
    merged = [*map(_merge_submission, states, stored, submissions, strict=True)]
    if paths and not any(is_checked(sentence) for group in merged for sentence in group):
        hint = "correct a HEAD or DEPREL, add the comment `# checked = yes`, or pass --checked"
        raise InputError(f"no sentence is checked; {hint}", paths[0])
    for state, corrections, files in zip(states, merged, submissions, strict=True):
        if checked := [*filter(is_checked, corrections)]:
            key = _compute_round_key(run, state, corrections, recipe)
            last = state.record.rounds[-1] if state.record.rounds else None
            is_changed = not last or (last.key != key and (files or not last.is_finished))
            if is_changed or (last and last.has_model and not path_exists(state.model_directory)):
                state.start_round(key, corrections, checked)
            state.register_generated(corrections)
            for path, group in files.items():
                state.record.versions[str(path.resolve())] = [*map(compute_version_key, group)]
            state.save_record()
        elif state.record.rounds:
            raise InputError("no checked sentence would remain", state.directory)


def _merge_submission(
    state: RefinementState, stored: list[Sentence], files: dict[Path, list[Sentence]]
) -> list[Sentence]:
    """Return the accumulated corrections. What a file already had cannot undo a later change."""
    submitted, repeated = list[Sentence](), set[int]()
    for path, sentences in files.items():
        versions = {*state.record.versions.get(str(path.resolve()), ())}
        for sentence in sentences:
            if compute_version_key(sentence) in versions:
                repeated.add(len(submitted))
            submitted.append(sentence)
    return merge_corrections(stored, submitted, repeated)


def _group_by_language(
    sentences: Sequence[Sentence],
    path: Path,
    states: Sequence[RefinementState],
    originals: Sequence[Sequence[Sentence]],
) -> dict[int, list[Sentence]]:
    """Return `sentences` by the index in `states` of their language."""
    if not sentences:
        raise InputError("has no sentences", path)
    if len(states) == 1:
        return {0: [*sentences]}
    sentence_indices = [*map(SentenceIndex, originals)]

    def find_language(sentence: Sentence) -> int | None:
        matches = (index.find_sentence(sentence) for index in sentence_indices)
        return next((i for i, match in enumerate(matches) if match is not None), None)

    found = [*map(find_language, sentences)]
    label = get_language_code(path) or path.name.partition(".")[0]
    defaults = {i for i, state in enumerate(states) if state.language.has_alias(label)}
    defaults = defaults or {index for index in found if index is not None}
    groups = defaultdict(list)
    for sentence, index in zip(sentences, found, strict=True):
        if index is None and len(defaults) != 1:
            codes = ", ".join(state.language.code for state in states)
            raise sentence.create_error(f"its language is unknown; pass --lang with one of {codes}")
        groups[min(defaults) if index is None else index].append(sentence)
    return groups


def _log_status_counts(path: Path, sentence_count: int, corrections: Sequence[Sentence]) -> None:
    edited = [sentence for sentence in corrections if not is_checked(sentence)]
    checked_count, total = len(corrections) - len(edited), format_count(sentence_count, "sentence")
    logger.info("%s: %s of %s are checked.", path, f"{checked_count:,}", total)
    if edited:
        log_warning(
            f"{format_count(len(edited), 'edited sentence')} will be kept but not trained on, for "
            "lack of a corrected HEAD or DEPREL, or of `# checked = yes`",
            path,
            edited[0].line,
        )


def _compute_round_key(
    run: AugmentationRun, state: RefinementState, corrections: list[Sentence], recipe: Recipe
) -> str:
    settings = select_settings(recipe, "seed", "training", "dropout")
    inputs = state.record.treebank_checksum, run.find_student() is not None
    return compute_fingerprint([[*map(format_sentence, corrections)], settings, inputs])
