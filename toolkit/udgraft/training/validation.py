"""Scoring a model on gold trees, sharded over ranks."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import chain, islice, tee
from operator import add
from pathlib import Path

from udgraft.distributed.process_group import ProcessGroup
from udgraft.errors import InputError
from udgraft.evaluation.scores import Score, score
from udgraft.io.logging import log_warning
from udgraft.parser.batching import check_sentence_length
from udgraft.parser.model import ParserModel
from udgraft.parser.predictor import Predictor
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.annotation import TREE_COLUMNS, UNSPECIFIED_RELATION, keep_columns, set_tree
from udgraft.treebank.catalogue import Treebank
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.sentence import Sentence
from udgraft.treebank.structure import validate_tree

_METRICS_BY_COLUMN = {
    "deprel": {"UAS", "LAS", "CLAS", "MLAS", "BLEX"},
    "upos": {"UPOS", "MLAS"},
    "feats": {"UFeats", "MLAS"},
    "lemma": {"Lemmas", "BLEX"},
}


def validate_test_files(paths: Iterable[Path]) -> None:
    """Raise `InputError` if a sentence in `paths` is too long, or lacks its tree or its text."""
    for sentence in chain.from_iterable(map(read_conllu, paths)):
        check_sentence_length(sentence)
        validate_tree(sentence)
        if sentence.lacks_text:
            raise sentence.create_error("the sentence has no text (FORM is _)")


def is_scorable(treebank: Treebank) -> bool:
    """Return whether `treebank`'s test files are valid, and log a warning if they are not."""
    try:
        validate_test_files(treebank.test)
    except InputError as error:
        log_warning(f"{treebank.name} is not scored: {error}")
        return False
    return True


def score_model(
    model: ParserModel,
    gold_path: Path,
    process_group: ProcessGroup,
    pipeline: Pipeline | None = None,
    language: str | None = None,
) -> dict[str, Score]:
    """Return the metrics, on gold tokens, of the columns that `model` or `pipeline` predicts."""
    pipeline = pipeline or Pipeline()
    shard = islice(read_conllu(gold_path), process_group.rank, None, process_group.size)
    gold, inputs = tee(shard if model.predicts_trees else map(_set_placeholder_tree, shard))
    input_columns = [*model.input_columns, *(() if model.predicts_trees else TREE_COLUMNS)]
    unannotated = (keep_columns(input_columns, sentence) for sentence in inputs)
    predicted = pipeline.annotate_sentences(
        unannotated, partial(Predictor(model).parse, language=language)
    )
    shard_scores = process_group.all_gather(score(gold, predicted))
    excluded = get_unpredicted_metrics(model, pipeline, input_columns)
    names = [name for name in shard_scores[0] if name not in excluded]
    return {name: reduce(add, (scores[name] for scores in shard_scores)) for name in names}


def get_unpredicted_metrics(
    model: ParserModel, pipeline: Pipeline, input_columns: Sequence[str]
) -> set[str]:
    """Return the metrics that depend on `input_columns`, or on a column that nothing predicts."""
    unpredicted = {"XPOS", "AllTags"}
    for column, metrics in _METRICS_BY_COLUMN.items():
        is_predicted = model.labels[column] and column not in input_columns
        if not is_predicted and column not in pipeline.settings.get_columns_from("analyser"):
            unpredicted |= metrics
    return unpredicted


def _set_placeholder_tree(sentence: Sentence) -> Sentence:
    """Give `sentence` a chain tree and return it, because the scorer requires a tree."""
    word_count = len(sentence.words)
    set_tree(sentence, range(word_count), [UNSPECIFIED_RELATION] * word_count)
    return sentence
