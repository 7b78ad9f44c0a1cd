"""Training a run's segmenter on corrected sentences."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from udgraft.data.pipeline_data import PipelineTrainingData
from udgraft.errors import InputError
from udgraft.io.logging import log_warning, logger
from udgraft.runs.recipe import PipelineSettings
from udgraft.text.orthography import Orthography
from udgraft.text.pipeline import Pipeline
from udgraft.text.segmenters import Segmenter
from udgraft.treebank.conllu import write_conllu
from udgraft.treebank.corrections import match_words
from udgraft.treebank.sentence import Sentence, reconstruct_text

HELD_OUT_INTERVAL = 4


def refine_pipeline(
    data: PipelineTrainingData,
    checked: Sequence[Sentence],
    directory: Path,
    inherited: Pipeline | None = None,
) -> Pipeline:
    """Return the pipeline of `data` with a segmenter that is trained on the `checked` sentences.

    A few sentences cannot replace a dictionary, such as Thai's, or a pipeline that the run
    `inherited` from its teacher. Either is retained unless the trained segmenter is better on
    held-out sentences.
    """

    def train_pipeline(sentences: Sequence[Sentence]) -> Pipeline:
        write_conllu(path := directory / "segmentation.conllu", sentences)
        settings = data.recipe.pipeline.model_copy(update={"segmenter": "trained"})
        recipe = data.recipe.model_copy(update={"pipeline": settings})
        return replace(data, recipe=recipe, treebanks=[*data.treebanks, path]).train_pipeline()

    try:
        if inherited or _uses_dictionary(data.recipe.pipeline, data.language, checked):
            initial, held_out = inherited or data.train_pipeline(), checked[::HELD_OUT_INTERVAL]
            others = [each for index, each in enumerate(checked) if index % HELD_OUT_INTERVAL]
            trained_f1 = _compute_word_f1(train_pipeline(others), held_out) if others else 0
            if trained_f1 <= _compute_word_f1(initial, held_out):
                logger.info("The run's segmenter is retained, since a trained one is no better.")
                return initial
        return train_pipeline(checked)
    except InputError as error:  # An optional library is missing.
        log_warning(f"the run's segmenter is retained, since training failed: {error}")
        return inherited or data.train_pipeline()


def _uses_dictionary(settings: PipelineSettings, code: str, sentences: Sequence[Sentence]) -> bool:
    """Return whether the untrained segmenter of `settings` finds other tokens than the rules."""
    if settings.segmenter not in ("auto", "thai"):
        return False
    segmenter = Pipeline.train(
        PipelineSettings(segmenter=settings.segmenter), language=code
    ).segmenter
    rules, texts = Segmenter(code, Orthography()), (reconstruct_text(s).strip() for s in sentences)
    return any(segmenter.find_tokens(text) != rules.find_tokens(text) for text in texts)


def _compute_word_f1(pipeline: Pipeline, gold: Sequence[Sentence]) -> float:
    pairs = [(sentence, pipeline.tokenize_line(reconstruct_text(sentence))) for sentence in gold]
    match_count = sum(1 for pair in pairs for _ in match_words(*pair))
    return 2 * match_count / sum(len(sentence.words) for pair in pairs for sentence in pair)
