"""Scoring a model on every test set of a data directory."""

from functools import partial, reduce
from operator import add
from pathlib import Path

from udgraft.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from udgraft.distributed.signals import STOPPED_EXIT_CODE, handle_stop_signals
from udgraft.errors import InputError
from udgraft.evaluation.scores import Score
from udgraft.io.files import write_json
from udgraft.io.logging import log_warning, logger, track_progress
from udgraft.parser.metadata import describe_training_overlap, load_pipeline
from udgraft.training.validation import is_scorable, score_model
from udgraft.treebank.catalogue import Catalogue, Treebank
from udgraft.workflows.parse import guard_rank_zero_output, load_predictor

POOLED = "Pooled"

MetricScores = dict[str, Score]


def find_test_sets(data_directory: Path, labels: list[str] | None = None) -> list[Treebank]:
    """Return the treebanks that have a test set, limited to the languages in `labels` if given."""
    catalogue = Catalogue(data_directory / "ud")
    treebanks = [treebank for treebank in catalogue.treebanks if treebank.test]
    requested: list[Treebank] = []
    for language in map(catalogue.resolve_language, labels or []):
        if not (matches := [t for t in catalogue.get_treebanks(language) if t.test]):
            raise InputError(f"no test set for {language.name}", catalogue.directory)
        requested += matches
    if not treebanks:
        raise InputError("no test set: expected UD_*/*-ud-test.conllu here", catalogue.directory)
    return [treebank for treebank in treebanks if not labels or treebank in requested]


def score_test_sets(
    model_directory: Path,
    treebanks: list[Treebank],
    output_path: Path | None,
    process_group: ProcessGroup = SINGLE_PROCESS,
    overwrite: bool = False,
) -> dict[str, MetricScores]:
    """Return each treebank's scores on gold words by name, followed by the `POOLED` scores.

    A test set that is invalid, or that the model trained on, is skipped with a warning.
    """
    inputs = [*model_directory.rglob("*"), *(path for t in treebanks for path in t.test)]
    with guard_rank_zero_output(output_path, overwrite, inputs, process_group):
        results = _score_treebanks(model_directory, treebanks, process_group)
        results[POOLED] = _pool_scores([*results.values()])
        if output_path and process_group.is_rank_zero:
            percentages = {
                name: {metric: score.get_percentages() for metric, score in scores.items()}
                for name, scores in results.items()
            }
            write_json(output_path, percentages)
    return results


def _score_treebanks(
    model_directory: Path, treebanks: list[Treebank], process_group: ProcessGroup
) -> dict[str, MetricScores]:
    pipeline = load_pipeline(model_directory)
    model = load_predictor(model_directory, process_group).model
    results, overlaps = {}, []

    def is_valid_and_unseen(treebank: Treebank) -> bool:
        if not is_scorable(treebank):
            return False
        if overlap := describe_training_overlap(model_directory, treebank.test):
            log_warning(f"{treebank.name} is not scored: {overlap}")
            overlaps.append(overlap)
        return not overlap

    with (
        handle_stop_signals(ctrl_c=False) as stop,
        track_progress("Scoring test sets", len(treebanks)) as advance,
    ):
        for treebank in treebanks:
            if any(process_group.all_gather(stop.is_set())):
                logger.info("Stopped while scoring. The same command scores again.")
                raise SystemExit(STOPPED_EXIT_CODE)
            if process_group.run_on_rank_zero(partial(is_valid_and_unseen, treebank)):
                results[treebank.name] = _pool_scores(
                    [
                        score_model(model, path, process_group, pipeline, treebank.language.code)
                        for path in treebank.test
                    ]
                )
            advance(1)
    if not results:
        raise InputError(": ".join(["no test set can be scored", *overlaps[:1]]))
    return results


def _pool_scores(results: list[MetricScores]) -> MetricScores:
    return {metric: reduce(add, (scores[metric] for scores in results)) for metric in results[0]}
