"""The stages that only an experiment has: test sets, pipelines, scores and subword coverage."""

import random
from collections.abc import Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from udgraft.data.pipeline_data import PipelineTrainingData
from udgraft.evaluation.counts import sentence_counts
from udgraft.evaluation.scores import METRICS
from udgraft.experiment.plan import COUNTS_FILE, get_treebank_path
from udgraft.io.files import write_atomically, write_text
from udgraft.runs.recipe import Limit, resolve_limit
from udgraft.runs.records import Json
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.annotation import TREE_COLUMNS, keep_columns
from udgraft.treebank.catalogue import Treebank
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.sampling import sample_words
from udgraft.treebank.sentence import Sentence, reconstruct_text
from udgraft.treebank.splitting import Splitter
from udgraft.workflows import costs
from udgraft.workflows.graph import PathIdentifier, Stage, StageContext, StageGraph
from udgraft.workflows.text_stages import describe_pipeline_data

if TYPE_CHECKING:
    from udgraft.parser.predictor import Predictor

MAX_COVERAGE_SOURCES = 12

Counts = NDArray[np.int32]  # (sentences, metrics, 3)


class TestSetsStage(Stage, frozen=True):
    """Writes what every system is scored on: whole test sets, samples of them, or folds."""

    kind = "tests"
    settings = ("seed",)
    unhashed_fields = {"treebanks"}

    target_files: dict[str, list[Path]]  # by treebank name
    other_files: dict[str, list[Path]]
    treebanks: list[Treebank]
    max_other_words: Limit | None
    fold_count: int | None

    def run(self, context: StageContext) -> Json:
        from udgraft.training.validation import is_scorable

        test_sets = {}
        for treebank in self.treebanks:
            name, is_target = treebank.name, treebank.name in self.target_files
            if not (is_target or is_scorable(treebank)):
                continue
            paths, fold_sizes = (self.target_files | self.other_files)[name], []
            if self.fold_count:
                paths = self._write_folds(context.directory, name, paths, self.fold_count)
                fold_sizes = [len([*read_conllu(path)]) for path in paths]
            sentences = [*chain.from_iterable(map(read_conllu, paths))]
            if not is_target and (max_words := resolve_limit(self.max_other_words or "all")):
                sentences = sample_words(sentences, max_words, random.Random(self.recipe.seed))
            write_conllu(get_treebank_path(context.directory, name), sentences)
            sentence_count = treebank.training_sentence_count
            test_sets[name] = {"training_sentences": sentence_count, "fold_sizes": fold_sizes}
        return {"test_sets": test_sets}

    def _write_folds(self, directory: Path, name: str, paths: list[Path], count: int) -> list[Path]:
        """Write each fold's train and test file, and return the paths of the test files."""
        splits = Splitter(paths, seed=self.recipe.seed).split_into_folds(count, f"{name}-ud")
        for path, texts in splits.items():
            with write_text(directory / path) as file:
                file.writelines(texts)
        test_paths = [get_treebank_path(directory, name, fold) for fold in range(1, 1 + count)]
        # Treebanks repeat sentences, and a fold must not train on one that it is tested on.
        for fold, test_path in enumerate(test_paths, 1):
            tested = {(*sentence.forms,) for sentence in read_conllu(test_path)}
            train = get_treebank_path(directory, name, fold, "train")
            write_conllu(train, [s for s in read_conllu(train) if (*s.forms,) not in tested])
        return test_paths


class PipelineStage(Stage, frozen=True):
    """Trains the segmenter and analyser with which one arm reads one language."""

    kind = "pipeline"
    unhashed_fields = {"data"}

    data: PipelineTrainingData

    def get_key(self, identify: PathIdentifier) -> Json:
        return super().get_key(identify) | describe_pipeline_data(self.data, identify)

    def run(self, context: StageContext) -> None:
        self.data.train_pipeline().save(context.directory / "pipeline")


class ScoredFile(BaseModel, frozen=True):
    """A test set, or one fold of it."""

    treebank: str
    fold: int | None
    gold: Path
    is_target: bool
    language: str
    pipeline: Path | None = None
    model: Path | None = None  # Default: the stage's.


class ScoresStage(Stage, frozen=True):
    """Writes a model's per-sentence counts, and its parses of the target languages."""

    kind = "scores"
    resource_class = "node"

    model: Path
    test_sets: list[ScoredFile]
    from_text: bool  # whether the target languages' test sets are segmented from raw text

    def run(self, context: StageContext) -> None:
        from udgraft.workflows.parse import load_predictor

        process_group, precision = context.process_group, self.recipe.machine.precision
        files = [file for file in self.test_sets if file.is_target or file.gold.exists()]
        indices = process_group.get_shard_indices([file.gold.stat().st_size for file in files])
        local_results = {}
        for model in dict.fromkeys(file.model or self.model for file in files):
            predictor = load_predictor(model, process_group, precision=precision)
            for index in indices.tolist():
                if (files[index].model or self.model) == model:
                    local_results[index] = self._score_file(files[index], predictor)
        results = {
            i: r for shard in process_group.all_gather(local_results) for i, r in shard.items()
        }

        def write_results() -> None:
            counts: dict[str, list[Counts]] = {}
            for index, file in enumerate(files):
                file_counts, parsed = results[index]
                counts.setdefault(file.treebank, []).append(file_counts)
                if file.is_target:
                    path = get_treebank_path(context.directory, file.treebank, file.fold)
                    write_conllu(path, parsed)
            _save_counts(context.directory, {n: np.concatenate(c) for n, c in counts.items()})

        process_group.run_on_rank_zero(write_results)

    def estimate_cost(self, graph: StageGraph) -> costs.Cost:
        producer = graph.stages[str(graph.get_producer(self.test_sets[0].gold))]
        tests = TestSetsStage.model_validate(producer.fields)
        max_words = resolve_limit(tests.max_other_words or "all")
        word_count = sum(
            costs.count_words(tests.target_files[file.treebank]) / (tests.fold_count or 1)
            if file.is_target
            else costs.count_words(tests.other_files[file.treebank], max_words)
            for file in self.test_sets
        )
        return costs.estimate_parsing_cost(self.recipe, word_count)

    def _score_file(self, file: ScoredFile, predictor: Predictor) -> tuple[Counts, list[Sentence]]:
        """Return the counts, 0 for a metric that is not predicted, and a target's parses."""
        from udgraft.training.validation import get_unpredicted_metrics

        pipeline = Pipeline.load(file.pipeline) if file.pipeline else Pipeline()
        gold, input_columns = [*read_conllu(file.gold)], []
        if self.from_text and file.is_target:  # One paragraph, without sentence boundaries.
            text = "".join(map(reconstruct_text, gold)) + "\n"
            sentences = pipeline.segment_text([text], "paragraphs")
        else:
            input_columns = pipeline.settings.get_columns_from("input")
            input_columns += predictor.model.input_columns
            input_columns += TREE_COLUMNS if pipeline.settings.tree == "input" else []
            sentences = (keep_columns(input_columns, sentence) for sentence in gold)
        parsed = [
            *pipeline.annotate_sentences(
                sentences, partial(predictor.parse, language=file.language)
            )
        ]
        counts = sentence_counts(gold, parsed)
        unpredicted = get_unpredicted_metrics(predictor.model, pipeline, input_columns)
        counts[:, [*map(METRICS.index, unpredicted)]] = 0
        return counts, parsed if file.is_target else []


class PredictionsStage(Stage, frozen=True):
    """Writes the counts of another parser's output, which need not consist of valid trees."""

    kind = "predictions"

    gold_and_predicted: dict[str, tuple[Path, Path]]  # by treebank name

    def run(self, context: StageContext) -> None:
        counts = {}
        for name, (gold, predicted) in self.gold_and_predicted.items():
            parsed = [*read_conllu(predicted, lenient=True)]
            counts[name] = sentence_counts(read_conllu(gold), parsed, lenient=True)
            write_conllu(get_treebank_path(context.directory, name), parsed)
        _save_counts(context.directory, counts)


class CoverageStage(Stage, frozen=True):
    """Measures what fraction of one text's subwords another has (Mao et al. 2025, Figure 13)."""

    kind = "coverage"

    model: Path
    target_files: dict[str, list[Path]]
    source_files: dict[str, list[Path]]  # Only those that cover the targets best are reported.

    def run(self, context: StageContext) -> Json:
        from udgraft.parser.serialization import load_model

        splitter = load_model(self.model).encoder.splitter

        def collect_subwords(paths: list[Path]) -> set[int]:
            forms = {form for path in paths for s in read_conllu(path) for form in s.forms}
            return {*splitter.split_words([*forms]).ids.tolist()}

        subwords = {name: collect_subwords(paths) for name, paths in self.target_files.items()}
        sources = {name: collect_subwords(paths) for name, paths in self.source_files.items()}
        ranked = sorted(
            sources, key=lambda n: -sum(len(y & sources[n]) / len(y) for y in subwords.values())
        )
        subwords |= {n: sources[n] for n in sorted(ranked[:MAX_COVERAGE_SOURCES]) if sources[n]}
        fractions = [[len(y & x) / len(y) for x in subwords.values()] for y in subwords.values()]
        return {"names": [*subwords], "shares": fractions}


def _save_counts(directory: Path, counts: Mapping[str, Counts]) -> None:
    with write_atomically(directory / COUNTS_FILE) as temporary_path:
        np.savez_compressed(temporary_path, allow_pickle=False, **counts)
