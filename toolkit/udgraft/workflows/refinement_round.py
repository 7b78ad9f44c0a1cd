"""One round of `udgraft refine`: cross-validation, training, new trees and the next batch."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np

from udgraft.augment.regeneration import regenerate_trees
from udgraft.data.pipeline_data import PipelineTrainingData
from udgraft.data.sources import TreebankFiles
from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.evaluation.cross_validation import estimate_metrics, plan_folds
from udgraft.io.files import path_exists, remove_path, remove_temporary_files
from udgraft.io.logging import format_count, log_warning, logger
from udgraft.io.outputs import guard_output
from udgraft.parser.inventory import load_inventories
from udgraft.parser.metadata import (
    describe_training_overlap,
    hash_sentence,
    load_pipeline,
    read_sentence_hashes,
)
from udgraft.parser.serialization import load_model, save_model
from udgraft.runs.recipe import Recipe
from udgraft.text.pipeline import Pipeline
from udgraft.text.pretokenized import retain_user_tokens
from udgraft.training.fine_tuning import FineTuner
from udgraft.training.lexicon import install_lexicons
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.corrections import SentenceIndex
from udgraft.treebank.files import deduplicate_sentence_ids
from udgraft.treebank.review import is_checked
from udgraft.treebank.sentence import Sentence
from udgraft.workflows.parse import load_predictor, map_distributed
from udgraft.workflows.refine import AugmentationRun, write_batch
from udgraft.workflows.refinement_state import CrossValidationResult, RefinementState
from udgraft.workflows.segmenter_refinement import refine_pipeline
from udgraft.workflows.text_stages import TextStage
from udgraft.workflows.treebank_stages import TreesStage


class RefinementRound:
    """The last round of `state`. Each step is recorded, so that an interrupted round resumes.

    Every round trains the run's own model on all corrections, so a revised one leaves no trace.
    """

    def __init__(self, run: AugmentationRun, state: RefinementState, recipe: Recipe):
        self._run, self._state, self._recipe = run, state, recipe
        self._record, self._code = state.record.rounds[-1], state.language.code
        self._trees_stage = run.get_stage(TreesStage, state.language)
        self._teacher, self._student = (
            run.resolve_path(self._trees_stage.teacher),
            run.find_student(),
        )
        self._work_directory = state.get_round_directory(self._record.number) / "work"
        self._corrections = state.read_corrections()
        self._checked = [*filter(is_checked, self._corrections)]
        self._tuners: dict[Path, FineTuner] = {}

    def finish_round(self, batch_word_count: int | None, overwrite: bool = False) -> None:
        state, record = self._state, self._record
        words = format_count(record.word_count, "checked word")
        logger.info("%s, round %d: %s.", state.language.name, record.number, words)
        for directory in (state.directory, self._work_directory.parent):
            remove_temporary_files(directory)
        if not record.has_model:
            with guard_output(state.model_directory, overwrite=overwrite):
                record.score = record.score or self._cross_validate()
                state.save_record()
                self._train_model()
            record.has_model = True
            state.save_record()
        treebank_path = state.get_treebank_path(record.number)
        if not path_exists(treebank_path):
            edited = (sentence for sentence in self._corrections if not is_checked(sentence))
            sentences = chain(self._checked, edited, self._regenerate_trees())
            write_conllu(treebank_path, deduplicate_sentence_ids(sentences))
        pool = [sentence for sentence in read_conllu(treebank_path) if sentence.is_synthetic]
        state.register_generated(pool)
        if not path_exists(state.get_batch_path(record.number)):
            write_batch(state, record.number, pool, batch_word_count)
        record.is_finished = True
        state.save_record()
        remove_path(self._work_directory)

    @cached_property
    def _originals(self) -> list[Sentence]:
        return [*read_conllu(self._state.originals_path)]

    def _cross_validate(self) -> CrossValidationResult | None:
        """Score held-out corrections with models that never trained on any tree of their text."""
        checked = self._checked
        folds = plan_folds(checked, self._recipe.seed)
        if not folds:
            return None
        gold = [checked[index] for fold in folds for index in fold]
        start = self._student if self._student and not self._has_seen(gold) else self._teacher
        tuner, after = self._get_tuner(start), list[Sentence]()
        with tuner.cache_sentences(checked):
            before = tuner.parse_words(tuner.restore_model(), gold)
            for number, fold in enumerate(folds, 1):
                directory, held_out = self._work_directory / f"fold-{number}", {*fold}
                if not path_exists(path := directory / "parsed.conllu"):
                    logger.info("Cross-validation, fold %d of %d.", number, len(folds))
                    train = [each for index, each in enumerate(checked) if index not in held_out]
                    model, _ = tuner.train_model(train, directory)
                    write_conllu(path, tuner.parse_words(model, (checked[i] for i in fold)))
                after.extend(read_conllu(path))
        return CrossValidationResult(
            is_conservative=start != (self._student or self._teacher),
            fold_count=len(folds),
            sentence_count=len(gold),
            word_count=sum(len(sentence.words) for sentence in gold),
            metrics=estimate_metrics(gold, before, after),
        )

    def _has_seen(self, sentences: Sequence[Sentence]) -> bool:
        """Return whether the student trained on a tree of one of `sentences`."""
        hashes = np.array([*map(hash_sentence, sentences)], np.uint64)
        if self._student and np.isin(hashes, read_sentence_hashes(self._student)).any():
            return True
        index = SentenceIndex(self._originals)  # A corrected form changes a sentence's hash.
        return any(index.find_sentence(sentence) is not None for sentence in sentences)

    def _get_tuner(self, model_directory: Path) -> FineTuner:
        if model_directory not in self._tuners:
            self._tuners.clear()
            model, lexicon = load_model(model_directory), self._trees_stage.lexicon
            if model_directory == self._teacher:  # A student has its lexicon and an identifier.
                lexicons = {self._code: self._run.resolve_path(lexicon)} if lexicon else {}
                text = TreebankFiles("", (self._state.originals_path,), "", is_synthetic=True)
                install_lexicons(model.encoder, lexicons, [text])
            if inventory := self._trees_stage.inventory:
                model.inventories |= load_inventories(self._run.resolve_path(inventory))
            changes = {"ud_constraints": self._run.plan.recipe.model.ud_constraints}
            model.settings = model.settings.model_copy(update=changes)
            self._tuners[model_directory] = FineTuner(model, self._recipe, self._code)
        return self._tuners[model_directory]

    def _train_model(self) -> None:
        start, data = self._student or self._teacher, self._pipeline_data
        inherited = self._create_inherited_pipeline()
        pipeline = refine_pipeline(data, self._checked, self._work_directory, inherited)
        logger.info("Training the parser on all corrections, from %s.", start)
        tuner, self._tuners = self._get_tuner(start), {}
        model, dataset = tuner.train_model(self._checked, self._work_directory / "parser")
        save_model(
            self._state.model_directory,
            model,
            dataset.sources,
            pipeline,
            sentence_hashes=[*map(hash_sentence, self._checked)],
            subword_ids=dataset.collect_subword_ids(),
            init=start,
        )
        if message := describe_training_overlap(self._state.model_directory, data.held_out):
            log_warning(f"{message}, so it cannot be scored on that file")

    def _create_inherited_pipeline(self) -> Pipeline | None:
        """Return the run's pipeline if it came from the teacher's, and otherwise None."""
        stage = self._run.get_stage(TextStage, self._state.language)
        if not stage.teacher_pipeline:
            return None
        path = self._run.resolve_path(stage.teacher_pipeline)
        changes = {"segmenter_data": self._pipeline_data, "teacher_pipeline": path}
        return stage.model_copy(update=changes).create_pipeline()

    @cached_property
    def _pipeline_data(self) -> PipelineTrainingData:
        """The current paths of the run's segmenter data, with all its pipeline settings."""
        data = self._run.get_stage(TextStage, self._state.language).segmenter_data
        treebanks, raw, held_out = (
            [*map(self._run.resolve_path, paths)]
            for paths in (data.treebanks, data.raw, data.held_out)
        )
        if missing := [path for path in treebanks + raw + held_out if not path_exists(path)]:
            log_warning("is missing, so the segmenter is trained on less data", missing[0])
            treebanks, raw, held_out = [*filter(path_exists, treebanks)], [], []
        recipe = data.recipe.model_copy(update={"pipeline": self._run.plan.recipe.pipeline})
        return PipelineTrainingData(recipe, self._code, treebanks, raw, held_out)

    def _regenerate_trees(self) -> Iterator[Sentence]:
        index, directory = SentenceIndex(self._originals), self._state.model_directory
        corrected = {*chain.from_iterable(map(index.find_parts, self._corrections))}
        originals = [each for i, each in enumerate(self._originals) if i not in corrected]
        precision = self._recipe.machine.precision
        predictor = load_predictor(directory, SINGLE_PROCESS, precision=precision)
        pipeline, data = load_pipeline(directory), self._pipeline_data
        layout = data.recipe.text.layout
        pipeline.segmenter = retain_user_tokens(pipeline.segmenter, data.raw, layout)
        regenerate = partial(
            regenerate_trees,
            predictor=predictor,
            pipeline=pipeline,
            language=self._code,
            corrected_word_count=self._record.word_count,
        )
        chunk_size, task = predictor.chunk_word_count, f"{self._code}: generating trees"
        return map_distributed(
            regenerate, originals, chunk_size, SINGLE_PROCESS, task, len(originals)
        )
