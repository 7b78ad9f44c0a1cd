"""The stages that adapt an encoder and train a teacher or a student."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from udgraft.data.isolation import ZeroShotPolicy
from udgraft.data.pipeline_data import PipelineTrainingData
from udgraft.data.sources import Sources, TreebankFiles
from udgraft.errors import InputError
from udgraft.io.files import path_exists, read_json, write_json
from udgraft.io.logging import log_warning, logger
from udgraft.parser.metadata import (
    ENCODER_DIRECTORY,
    get_source_language,
    get_trained_languages,
    read_model_metadata,
)
from udgraft.projection.corpora import read_translation_weights, sample_parallel_rows
from udgraft.runs.recipe import Recipe, resolve_limit
from udgraft.runs.records import Json
from udgraft.text.corpora import sample_raw_text
from udgraft.treebank.languages import Language
from udgraft.workflows import costs
from udgraft.workflows.graph import (
    EncoderReference,
    PathIdentifier,
    Stage,
    StageContext,
    StageGraph,
)
from udgraft.workflows.label_stage import find_inventories
from udgraft.workflows.text_stages import (
    GLOSSES_FILE,
    ParallelInputStage,
    TargetData,
    add_alignment_stage,
    describe_pipeline_data,
)
from udgraft.workflows.treebank_stages import add_lexicon_stage

ADAPTATION_TEXT_FILE = "to-adapt.json"
ARCHITECTURE_KEYS = {"parser", "stanza_terms", "upos_input", "sentence_embedding", "super_tokens"}


class AdaptationTextStage(ParallelInputStage, frozen=True):
    """Stores the sentences and word glosses that the encoder is adapted to.

    It stores none for a language that the encoder knows, so that its text may change later.
    """

    kind = "glossing"
    settings = (
        *("seed", "text", "projection", "model.encoder"),
        *("adapt.sentences", "adapt.new_words", "adapt.least_unknown"),
    )
    # The other fields determine `glosses`, whose stage also depends on `augment.sentences`.
    unhashed_fields = ParallelInputStage.unhashed_fields | {"glosses"}
    outputs = (ADAPTATION_TEXT_FILE,)

    encoder: EncoderReference
    glosses: Path | None

    def run(self, context: StageContext) -> None:
        from udgraft.parser.encoder import Encoder
        from udgraft.training.vocabulary_extension import compute_unknown_word_fraction

        settings, sentence_filter = self.recipe.adapt, self.create_filter(context)
        sample = sample_raw_text(self.segmenter_data.raw, sentence_filter, 0, settings.sentences)
        sentences = [sentence.forms for sentence in sample.em_sentences]
        encoder = Encoder.load(self.encoder.source, max_layer_count=1)
        fraction = compute_unknown_word_fraction(encoder, sentences)
        is_skipped = fraction < settings.least_unknown
        suffix = ", so it is left out" if is_skipped else ""
        logger.info(
            "%s: %.0f%% of the words are unknown%s.", self.language_name, 100 * fraction, suffix
        )
        glosses = self._load_glosses(context) if settings.new_words and not is_skipped else {}
        contents = {"sentences": [] if is_skipped else sentences, "glosses": glosses}
        write_json(context.directory / ADAPTATION_TEXT_FILE, contents)

    def _load_glosses(self, context: StageContext) -> Mapping[str, Mapping[str, float]]:
        """Return the alignment stage's glosses, or align the text if no stage has stored them."""
        from udgraft.augment.selection import compute_glosses

        if self.glosses and path_exists(self.glosses):
            return read_json(self.glosses)
        sentence_filter = self.create_filter(context)
        rows = sample_parallel_rows(
            self.corpora, sentence_filter, self.recipe.projection.most_aligned
        )
        priors = read_translation_weights(self.word_lists)
        return compute_glosses(rows, self.recipe.projection, sentence_filter.pipeline, priors)


class AdaptStage(Stage, frozen=True):
    """Adapts the encoder to the target languages by masked language modelling."""

    kind = "adapt"
    resource_class = "train"
    settings = ("seed", "adapt", "model.encoder", "model.layers")
    outputs = ("encoder",)

    encoder: EncoderReference
    texts: list[Path]

    @property
    def is_replaceable(self) -> bool:
        return False

    def check_inputs(self) -> None:
        from udgraft.parser.encoder_loading import check_encoder

        check_encoder(self.encoder.source, self.recipe, will_adapt=True)

    def run(self, context: StageContext) -> Json:
        from udgraft.training.masked_lm_task import adapt_encoder

        return adapt_encoder(
            self.recipe, self.encoder.source, self.texts, context.directory, context.process_group
        )

    def estimate_cost(self, graph: StageGraph) -> costs.Cost:
        subword_count = self.recipe.adapt.subwords * len(self.texts)
        sizes = costs.estimate_encoder_bytes(
            self.encoder.source, resolve_limit(self.recipe.model.layers)
        )
        cost = costs.estimate_training_cost(self.recipe, subword_count)
        return cost._replace(disk_bytes=sum(sizes))


class TrainStage(Stage, frozen=True):
    """Trains a parser, starting from one of `initial_model`, `adapted_encoder` and `encoder`."""

    kind = "train"
    resource_class = "train"
    settings = ("seed", "model", "dropout", "training", "data.tags_only", "data.vector_words")
    unhashed_fields = {
        "sources",
        "pipeline_data",
        "curve_test_sets",
        "curve_points",
        "is_student",
        "inventories",
    }
    outputs = ("model",)

    sources: Sources
    initial_model: Path | None = None
    adapted_encoder: Path | None = None
    encoder: EncoderReference | None = None
    pipeline_data: PipelineTrainingData | None = None  # Default: that of `initial_model`.
    lexicons: dict[str, Path] = {}  # by language code
    inventories: list[Path] = []
    orthographies: dict[str, Path] = {}  # by language code
    # Training takes `step_count` steps, or `step_ratio` times the "steps" in the JSON file
    # `reference_record`, or else as many as its epochs have.
    step_count: int | None = None
    reference_record: Path | None = None
    step_ratio: float = 1
    curve_test_sets: dict[str, Path] = {}
    curve_points: int = 0
    is_student: bool = False

    @property
    def is_replaceable(self) -> bool:
        return self.is_student

    def get_key(self, identify: PathIdentifier) -> Json:
        def describe_treebanks(treebanks: list[TreebankFiles]) -> Json:
            return {
                f"{position} {treebank.name}": {
                    "files": [*map(identify, treebank.paths)],
                    "words": treebank.max_words,
                    "sentences": treebank.max_sentences,
                    "least_confidence": treebank.min_confidence,
                    "morph": treebank.morph.model_dump() if treebank.morph.is_enabled else None,
                }
                for position, treebank in enumerate(treebanks, 1)
            }

        vectors = self.recipe.data.vectors
        inventories = (
            {"inventories": [*map(identify, self.inventories)]} if self.inventories else {}
        )
        return super().get_key(identify) | {
            **inventories,
            "train": describe_treebanks(self.sources.train),
            "dev": describe_treebanks(self.sources.dev),
            "vectors": identify(Path(vectors)) if vectors else None,
            "pipeline": self.pipeline_data and describe_pipeline_data(self.pipeline_data, identify),
        }

    def check_inputs(self) -> None:
        if self.encoder:
            from udgraft.parser.encoder_loading import check_encoder

            check_encoder(self.encoder.source, self.recipe)

    def run(self, context: StageContext) -> Json:
        from udgraft.training.parser_task import LearningCurves, train_parser

        if self.initial_model:
            check_architecture(self.recipe, self.initial_model)
        step_count = self.step_count
        if self.reference_record:
            step_count = round(self.step_ratio * read_json(self.reference_record)["steps"])
        return train_parser(
            self.recipe,
            self.sources,
            context.directory,
            self.initial_model,
            self.adapted_encoder or (self.encoder.source if self.encoder else ""),
            step_count,
            LearningCurves(self.curve_test_sets, self.curve_points),
            self.pipeline_data,
            context.process_group,
            self.lexicons,
            self.inventories,
            orthographies=self.orthographies,
        )

    def estimate_cost(self, graph: StageGraph) -> costs.Cost:
        settings = self.recipe.training
        dev_word_count = sum(costs.count_words(t.paths, t.max_words) for t in self.sources.dev)
        curve_word_count = self.curve_points * costs.count_words(self.curve_test_sets.values())
        cost = costs.estimate_training_cost(
            self.recipe,
            self._estimate_step_count(graph) * settings.batch_subwords,
            settings.frozen_layers,
            curve_word_count + settings.epochs * dev_word_count,
        )
        sizes, frozen_count = self._estimate_encoder_bytes(graph), settings.frozen_layers
        if frozen_count > (layer_count := len(sizes) - 1):
            message = f"training.frozen_layers is {frozen_count}, but the encoder has {layer_count}"
            raise InputError(f"{message} layers")
        if self.initial_model and frozen_count:  # Unchanged weights are hard links.
            del sizes[bool(self.lexicons) : 1 + frozen_count]
        return cost._replace(disk_bytes=sum(sizes))

    def _estimate_encoder_bytes(self, graph: StageGraph) -> list[float]:
        path = self.initial_model or self.adapted_encoder
        origin: Any = self
        if path and not (name := graph.get_producer(path)):
            return costs.estimate_encoder_bytes(path / ENCODER_DIRECTORY, None)
        if path and isinstance(origin := graph.stages[str(name)].load_stage(), TrainStage):
            return origin._estimate_encoder_bytes(graph)
        return costs.estimate_encoder_bytes(
            origin.encoder.source, resolve_limit(origin.recipe.model.layers)
        )

    def _estimate_step_count(self, graph: StageGraph) -> float:
        if self.step_count:
            return self.step_count
        if self.reference_record and (name := graph.get_producer(self.reference_record)):
            reference = TrainStage.model_validate(graph.stages[name].fields)
            return self.step_ratio * reference._estimate_step_count(graph)
        word_count = sum(
            self.recipe.augment.sentences * costs.WORDS_PER_SENTENCE
            if treebank.is_synthetic
            else costs.count_words(filter(path_exists, treebank.paths), treebank.max_words)
            for treebank in self.sources.train
        )
        settings = self.recipe.training
        return settings.epochs * costs.SUBWORDS_PER_WORD * word_count / settings.batch_subwords


def add_teacher_stages(
    graph: StageGraph,
    data: TargetData,
    recipe: Recipe,
    sources: Sources,
    language: Language | None = None,
    **fields: Any,
) -> Path:
    """Add a teacher's training, after any adaptation, and return the model's path.

    With an "auto" encoder it is the teacher of `language`, or else that of most languages.
    """
    name = data.select_encoder(recipe, language)
    is_main = name == data.select_encoder(recipe)
    suffix = "" if is_main else f"-{1 + recipe.model.auto_encoders.index(name)}"
    recipe = recipe.resolve_auto_encoder(name)
    fields |= _add_encoder_stages(graph, data, recipe, sources, suffix)
    stage, label = TrainStage(recipe=recipe, sources=sources, **fields), f"teacher{suffix}"
    return graph.add(stage, f"{label} seed{recipe.seed}", Path(label), "model") / "model"


def add_student_stages(
    graph: StageGraph,
    data: TargetData,
    recipe: Recipe,
    sources: Sources,
    teacher: Path,
    teacher_sources: Sources | None,
    teacher_languages: set[str],
    label: str = "student",
    **fields: Any,
) -> Path:
    """Add a student's training with the student's `recipe`, and return the model's path.

    `teacher_sources` is None if the teacher is given, in which case no encoder is adapted.
    """
    if recipe.student.start == "teacher":
        fields["initial_model"] = teacher
        if not graph.get_producer(teacher):
            check_architecture(recipe, teacher)
        codes = {treebank.text_language for treebank in sources.train if treebank.is_synthetic}
        lexicons = {
            language.code: add_lexicon_stage(
                graph, data, recipe, language, teacher, teacher_languages
            )
            for language in data.languages
            if language.code in codes
        }
        fields["lexicons"] = {code: path for code, path in lexicons.items() if path}
    else:
        recipe = recipe.resolve_auto_encoder(data.select_encoder(recipe))
        fields |= _add_encoder_stages(graph, data, recipe, teacher_sources)
    fields["inventories"] = find_inventories(graph, sources.train)
    pipeline_data = _select_pipeline_data(data, recipe, sources)
    stage = TrainStage(
        recipe=recipe, sources=sources, pipeline_data=pipeline_data, is_student=True, **fields
    )
    return graph.add(stage, f"{label} seed{recipe.seed}", Path("student"), "model") / "model"


def check_architecture(recipe: Recipe, model_directory: Path) -> None:
    """Raise `InputError` if `recipe` sets an architecture key that the stored model contradicts."""
    stored = read_model_metadata(model_directory).settings
    requested = recipe.model.model_dump(include=ARCHITECTURE_KEYS, exclude_defaults=True)
    for key, expected in requested.items():
        if (actual := getattr(stored, key)) != expected:
            message = f"has model.{key} = {actual}, and cannot continue with {expected}"
            raise InputError(message, model_directory)


def warn_about_unused_pipeline(data: TargetData, recipe: Recipe) -> None:
    if recipe.pipeline.is_language_specific and len(data.languages) > 1:
        log_warning(
            f"[pipeline] is set for {len(data.languages)} languages, but a model stores one "
            "language's pipeline; add each to a copy of the student with `udgraft pipeline`"
        )


def _add_encoder_stages(
    graph: StageGraph,
    data: TargetData,
    recipe: Recipe,
    teacher_sources: Sources | None,
    suffix: str = "",
) -> Json:
    """Add the adaptation stages if `recipe` enables them. Return the `TrainStage` field to set."""
    encoder = graph.resolve_encoder(recipe, data.directory)
    if not (recipe.adapt.is_enabled and teacher_sources):
        return {"encoder": encoder}
    teacher_languages, texts = {treebank.language for treebank in teacher_sources.train}, []
    for language in sorted(data.languages, key=lambda language: language.code):
        alignment, directory = add_alignment_stage(graph, data, recipe, language, teacher_languages)
        glosses = directory and directory / GLOSSES_FILE
        stage = AdaptationTextStage(**dict(alignment), encoder=encoder, glosses=glosses)
        code = language.code
        label, record_name = (
            f"glossing {code} seed{recipe.seed}",
            f"{code} text to adapt to{suffix}",
        )
        directory = graph.add(stage, label, Path("work", code + suffix), record_name)
        texts.append(directory / ADAPTATION_TEXT_FILE)
    adapt = AdaptStage(recipe=recipe, encoder=encoder, texts=texts)
    directory = graph.add(adapt, f"adapt seed{recipe.seed}", Path(f"adapted{suffix}"), "encoder")
    return {"adapted_encoder": directory / "encoder"}


def _select_pipeline_data(
    data: TargetData, recipe: Recipe, sources: Sources
) -> PipelineTrainingData | None:
    if not recipe.pipeline.is_language_specific or len(data.languages) != 1:
        return None
    (language,) = data.languages
    held_out = data.get_held_out_files(language)
    return PipelineTrainingData.from_treebanks(
        recipe, sources.train, language, data.directory, held_out
    )


def check_model_isolation(
    model_directory: Path, policy: ZeroShotPolicy
) -> tuple[set[str], set[str]]:
    """Raise `InputError` if a stored model has seen gold trees that `policy` withholds.

    Return the languages that it trained on, and those together with the ones it was selected on.
    """
    metadata = read_model_metadata(model_directory)
    trained, selected = {*get_trained_languages(metadata)}, {*metadata.chosen_on} - {""}
    unidentified_names = [
        source.name
        for source in metadata.sources
        if source.synthetic_sentences < source.sentences and not get_source_language(source)
    ]
    policy.check_model(model_directory, trained, selected, unidentified_names)
    return trained, trained | selected
