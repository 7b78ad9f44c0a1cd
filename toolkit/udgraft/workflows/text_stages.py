"""The stages that filter, sample and align a language's raw and parallel text."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from udgraft.data.pipeline_data import PipelineTrainingData
from udgraft.errors import InputError
from udgraft.io.logging import logger
from udgraft.io.manifest import read_source_ranks
from udgraft.parser.metadata import PIPELINE_DIRECTORY, load_pipeline
from udgraft.projection.corpora import (
    ParallelCorpus,
    ShiftedRun,
    WordListFiles,
    find_parallel_corpora,
    find_word_lists,
    read_translation_weights,
    sample_parallel_rows,
)
from udgraft.runs.defaults import AUTO_ENCODER
from udgraft.runs.recipe import PipelineSettings, Recipe
from udgraft.runs.records import Json
from udgraft.text.corpora import find_raw_text, list_raw_texts, sample_raw_text
from udgraft.text.filtering import LEAK, LeakFilter, SentenceFilter
from udgraft.text.orthography import ORTHOGRAPHY_FILE, describe_orthography, save_orthography
from udgraft.text.pipeline import Pipeline
from udgraft.text.pretokenized import retain_user_tokens
from udgraft.treebank.catalogue import Catalogue
from udgraft.treebank.conllu import write_conllu
from udgraft.treebank.languages import Language
from udgraft.workflows import costs
from udgraft.workflows.encoder_selection import select_encoder
from udgraft.workflows.graph import (
    PathIdentifier,
    Stage,
    StageContext,
    StageGraph,
    select_settings,
)

if TYPE_CHECKING:
    pass

UNLABELLED_FILE, EM_TEXT_FILE = "to-grow.conllu", "to-fit.conllu"
TRANSLATED_FILE, ALIGNMENTS_FILE = "translated.conllu", "alignments.json"
GLOSSES_FILE = "glosses.json"


@dataclass(frozen=True)
class TargetData:
    """The target languages of a run, and the data directory that holds their files."""

    directory: Path
    catalogue: Catalogue
    languages: list[Language]
    folded_files: dict[str, list[Path]] = field(default_factory=dict)  # by language code
    given_teacher: Path | None = None
    _selected_encoders: dict[tuple[str, ...], str] = field(default_factory=dict)

    def get_held_out_files(self, language: Language) -> list[Path]:
        folded_files = self.folded_files.get(language.code, [])
        return [*self.catalogue.get_held_out_files(language), *folded_files]

    def select_encoder(self, recipe: Recipe, language: Language | None = None) -> str:
        """Return the encoder for `language`, or else the one that most of the languages get."""
        candidates = recipe.model.auto_encoders
        if recipe.model.encoder != AUTO_ENCODER:
            return recipe.model.encoder
        if language is None:
            return max(
                candidates, key=[self.select_encoder(recipe, x) for x in self.languages].count
            )
        if (key := (language.code, *candidates)) not in self._selected_encoders:
            raw_text, held_out = (
                find_raw_text(self.directory, language),
                self.get_held_out_files(language),
            )
            self._selected_encoders[key] = select_encoder(
                candidates, language.name, raw_text, held_out, self.directory
            )
        return self._selected_encoders[key]


class TextInputStage(Stage, frozen=True):
    """A stage that reads a language's text through its segmenter and the sentence filter."""

    version = 2
    unhashed_fields = {"language_name", "segmenter_data"}

    language: str
    language_name: str
    raw_text: Path  # the first of `segmenter_data.raw`
    source_ranks: list[list[int]]
    held_out: list[Path]
    segmenter_data: PipelineTrainingData
    teacher_pipeline: Path | None = None  # Set if it was trained on this language.

    @classmethod
    def get_shared_fields(cls, data: TargetData, recipe: Recipe, language: Language) -> Json:
        raw_text = find_raw_text(data.directory, language)
        raw_texts = list_raw_texts(data.directory, language)
        held_out = data.get_held_out_files(language) if recipe.text.drop_leaks else []
        settings, treebanks = _select_segmenter(data, recipe, language)
        segmenter_recipe = Recipe(seed=recipe.seed, text=recipe.text, pipeline=settings)
        return {
            "recipe": recipe,
            "language": language.code,
            "language_name": language.name,
            "raw_text": raw_text,
            "source_ranks": [*map(list, read_source_ranks(raw_text))],
            "held_out": held_out,
            "segmenter_data": PipelineTrainingData(
                segmenter_recipe, language.code, treebanks, raw_texts, held_out
            ),
            "teacher_pipeline": _find_teacher_pipeline(data, recipe, language),
        }

    def get_key(self, identify: PathIdentifier) -> Json:
        pipeline = describe_pipeline_data(self.segmenter_data, identify)
        return super().get_key(identify) | {"pipeline": pipeline}

    def create_filter(self, context: StageContext) -> SentenceFilter:
        def load_components() -> tuple[LeakFilter, Pipeline]:
            pipeline, data = self.create_pipeline(), self.segmenter_data
            layout = self.recipe.text.layout
            pipeline.segmenter = retain_user_tokens(pipeline.segmenter, data.raw, layout)
            return LeakFilter.from_files(self.held_out), pipeline

        key = repr((self.segmenter_data, self.teacher_pipeline))
        leak_filter, pipeline = context.get_cached(key, load_components)
        return SentenceFilter(self.recipe.text, leak_filter, self.recipe.seed, pipeline)

    def create_pipeline(self) -> Pipeline:
        """Return a pipeline that prefers the teacher's segmenter and its gold profile."""
        data, code = self.segmenter_data, self.language
        pipeline = data.train_pipeline()
        stored = Pipeline.load(self.teacher_pipeline) if self.teacher_pipeline else Pipeline()
        if stored.is_trained_for(code):
            logger.info("%s is segmented by the teacher's pipeline.", self.language_name)
            pipeline = stored.with_orthography(code, pipeline.orthographies[code])
        if (profile := stored.orthographies.get(code)) and profile.gold_sentence_count:
            pipeline = pipeline.with_orthography(code, pipeline.orthographies[code].merge(profile))
        return pipeline

    def report_counts(self, description: str, sentence_filter: SentenceFilter) -> Json:
        """Log and return how many sentences `sentence_filter` has read and dropped."""
        drop_counts = ({LEAK: 0} if self.held_out else {}) | dict(sentence_filter.drop_counts)
        summary = ", ".join(f"{count:,} {reason}" for reason, count in drop_counts.items())
        total = sentence_filter.sentence_count
        logger.info("%s: %s sentences. Dropped: %s.", description, f"{total:,}", summary or "none")
        return {"lines": total, "dropped": drop_counts}


class TextStage(TextInputStage, frozen=True):
    """Samples the raw sentences that may get trees, and those that EM is fitted on."""

    kind = "text"
    settings = ("seed", "text", "augment.sentences")
    outputs = (UNLABELLED_FILE, EM_TEXT_FILE, ORTHOGRAPHY_FILE)

    def run(self, context: StageContext) -> Json:
        recipe, sentence_filter = self.recipe, self.create_filter(context)
        sample = sample_raw_text(
            self.segmenter_data.raw,
            sentence_filter,
            recipe.augment.sentences,
            recipe.text.fit_sentences,
        )
        for sentence in sample.unlabelled_sentences:
            sentence.comments[0] = f"# sent_id = {self.language}-{sentence.get_comment('sent_id')}"
        counts = self.report_counts(self.language_name, sentence_filter)
        if not self.held_out:
            logger.info("The leak filter had no dev or test sentence to check it against.")
        orthography = sentence_filter.pipeline.segmenter.orthography
        description = " ".join(describe_orthography(orthography))
        logger.info("Orthography of %s: %s", self.language_name, description)
        save_orthography(context.directory / ORTHOGRAPHY_FILE, orthography)
        return counts | {
            "orthography": orthography.model_dump(mode="json"),
            "to_grow": write_conllu(
                context.directory / UNLABELLED_FILE, sample.unlabelled_sentences
            ),
            "to_fit": write_conllu(context.directory / EM_TEXT_FILE, sample.em_sentences),
        }


class ParallelInputStage(TextInputStage, frozen=True):
    """A stage that also reads the language's parallel text."""

    corpora: list[ParallelCorpus]
    word_lists: list[WordListFiles] = []


class AlignmentStage(ParallelInputStage, frozen=True):
    """Aligns the parallel text, and selects the translated sentences that get trees."""

    kind = "alignment"
    # A migrated format-1 alignment has no glosses, so enabling a lexicon must repeat it.
    settings = ("seed", "text", "projection", "augment.sentences", "lexicon.max_words")
    outputs = (TRANSLATED_FILE, ALIGNMENTS_FILE, GLOSSES_FILE)

    def run(self, context: StageContext) -> Json:
        from udgraft.augment.selection import write_aligned_corpus

        sentence_filter = self.create_filter(context)
        max_count, shifted_runs = self.recipe.projection.most_aligned, list[ShiftedRun]()
        sentence_count = write_aligned_corpus(
            sample_parallel_rows(self.corpora, sentence_filter, max_count, shifted_runs.append),
            self.recipe.projection,
            self.recipe.augment.sentences,
            sentence_filter.pipeline,
            self.language,
            conllu_path=context.directory / TRANSLATED_FILE,
            alignments_path=context.directory / ALIGNMENTS_FILE,
            glosses_path=context.directory / GLOSSES_FILE,
            priors=read_translation_weights(self.word_lists),
        )
        codes = sorted({code for corpus in self.corpora for code in corpus.sources})
        if not codes:
            logger.info("There is no parallel/<corpus>.%s.txt, which would help.", self.language)
            return {"lines": 0, "dropped": {}, "languages": [], "to_grow": 0}
        description = f"Parallel text of {self.language_name} with {', '.join(codes)}"
        counts = self.report_counts(description, sentence_filter)
        counts["shifted_runs"] = [run._asdict() for run in shifted_runs]
        return counts | {"languages": codes, "to_grow": sentence_count}

    def estimate_cost(self, graph: StageGraph) -> costs.Cost:
        paths = [path for corpus in self.corpora for path in corpus.sources.values()]
        pair_count = costs.count_lines(paths, self.recipe.projection.most_aligned)
        return costs.Cost(other_seconds=3 + pair_count / costs.ALIGNED_PAIRS_PER_SECOND)


def add_text_stage(
    graph: StageGraph, data: TargetData, recipe: Recipe, language: Language
) -> tuple[TextStage, Path]:
    """Return the stage that samples the raw text of `language`, and its output directory."""
    stage = TextStage(**TextStage.get_shared_fields(data, recipe, language))
    return stage, add_language_stage(graph, stage, language.code, "text")


def add_alignment_stage(
    graph: StageGraph,
    data: TargetData,
    recipe: Recipe,
    language: Language,
    teacher_languages: set[str],
) -> tuple[AlignmentStage, Path | None]:
    """Return the stage, and its output directory, or None if `augment.method` does not add it."""
    corpora = find_parallel_corpora(data.directory, language, teacher_languages)
    stage = AlignmentStage(
        **AlignmentStage.get_shared_fields(data, recipe, language),
        corpora=corpora,
        word_lists=find_word_lists(data.directory, language),
    )
    if not recipe.augment.uses_projection:
        return stage, None
    return stage, add_language_stage(graph, stage, language.code, "alignment")


def add_language_stage(
    graph: StageGraph, stage: Stage, code: str, record_name: str, label: str = ""
) -> Path:
    """Add a stage whose fixed directory is `work/<code>`, and return its output directory."""
    label = f"{label or stage.kind} {code} seed{stage.recipe.seed}"
    return graph.add(stage, label, Path("work", code), f"{code} {record_name}")


def describe_pipeline_data(data: PipelineTrainingData, identify: PathIdentifier) -> Json:
    """Return the part of a stage key that determines the pipeline trained on `data`."""
    settings = select_settings(data.recipe, "seed", "pipeline")
    del settings["pipeline"]["analyser"]  # Its rule file is among `data.files`.
    file_counts = [len(paths) for paths in (data.treebanks, data.raw, data.held_out)]
    files = [*map(identify, data.files)]
    return settings | {"language": data.language, "file_counts": file_counts, "files": files}


def _find_teacher_pipeline(data: TargetData, recipe: Recipe, language: Language) -> Path | None:
    """Return the given teacher's pipeline if it knows `language` and `recipe` names no other."""
    is_withheld = any(map(language.has_alias, recipe.data.withhold))
    settings = recipe.pipeline
    if not data.given_teacher or is_withheld or settings.segmenter != "auto" or settings.analyser:
        return None
    pipeline = load_pipeline(data.given_teacher)
    is_known = language.code in pipeline.orthographies or pipeline.is_trained_for(language.code)
    return data.given_teacher / PIPELINE_DIRECTORY if is_known else None


def _select_segmenter(
    data: TargetData, recipe: Recipe, language: Language
) -> tuple[PipelineSettings, list[Path]]:
    """Return the pipeline settings that affect segmentation, and the segmenter's treebanks."""
    keys = {"segmenter", "analyser", "letters", "non_letters"}
    settings = PipelineSettings(**recipe.pipeline.model_dump(include=keys))
    if settings.segmenter != "trained":
        return settings, []
    is_withheld = any(map(language.has_alias, recipe.data.withhold))
    treebanks = [] if is_withheld else data.catalogue.get_treebanks(language)
    if paths := [path for treebank in treebanks for path in treebank.train]:
        return settings, paths
    if language.code in data.folded_files:  # All folds share this text, so none may train on it.
        return settings.model_copy(update={"segmenter": "auto"}), []
    reason = "is withheld" if is_withheld else "has no training treebank"
    message = f"{language.name} {reason}, so its segmenter cannot be trained"
    raise InputError(f"{message}; set pipeline.segmenter to another value than 'trained'")
