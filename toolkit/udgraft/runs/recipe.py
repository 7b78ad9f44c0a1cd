"""The recipe schema: a pydantic model for each TOML table. The reference shows their docstrings."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from udgraft.runs import defaults
from udgraft.runs.defaults import Decoder, Precision

Proportion = Annotated[float, Field(ge=0, lt=1)]
Limit = PositiveInt | Literal["all"]


def resolve_limit(limit: Limit) -> int | None:
    """Return `limit` as a slice bound: None for "all"."""
    return None if limit == "all" else limit


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class AdaptSettings(Settings):
    """Masked-LM adaptation of the encoder to the target languages, before parser training."""

    subwords: NonNegativeInt = 0
    """The subwords to read of each language, in at most five passes; 0 disables adaptation."""
    least_unknown: Proportion = 0
    """Skip a language if a smaller fraction of its words is unknown to the encoder."""
    sentences: Limit = 50_000
    """The size of a seeded sample of each raw text."""
    new_words: NonNegativeInt = 5000
    """The maximum number of a language's unknown words that get their own embedding."""
    least_count: PositiveInt = 3
    """The minimum frequency of such a word."""
    batch_subwords: PositiveInt = 384
    """The global batch size, including padding."""
    encoder_rate: PositiveFloat = 1e-4
    """The learning rate of the encoder's layers."""
    embedding_rate: PositiveFloat = 1e-3
    """The learning rate of the new words' embeddings."""

    @property
    def is_enabled(self) -> bool:
        return self.subwords > 0


TEACHER, BASELINE, GRID = "teacher", "baseline", "grid"
MAX_FOLDS = 100

ArmName = Annotated[str, StringConstraints(pattern=r"^\w[\w+.-]{0,79}$")]
StudentDataSource = Literal["synthetic", "folds"]


class ExperimentSettings(Settings):
    """The systems that an experiment trains, and the test sets on which it compares them."""

    languages: list[str] = []
    """The target languages. If empty, those cross-validated, or else those in `zero_shot`."""
    zero_shot: list[str] = []
    """Languages whose treebanks are withheld from every arm."""
    arms: list[ArmName] = Field(default=[BASELINE, "self", "unsup", "graft"], min_length=1)
    """Each is `"baseline"`, `"teacher"`, `"grid"`, a method, or a name in `[arms]`."""
    reference: ArmName | None = None
    """The arm that the others are tested against. By default the baseline, or else the first."""
    amounts: list[PositiveInt] = []
    """The tree counts to compare, for each language. If empty, `augment.sentences`."""
    together: bool = True
    """Train one student for all the languages."""
    alone: list[str] = []
    """Languages that also get a student of their own."""
    seeds: list[NonNegativeInt] = []
    """Repeat everything, from the teacher on, for each. If empty, the recipe's `seed`."""
    updates: PositiveInt | Literal["auto", "epochs"] = "auto"
    """Each student's steps. `"auto"`: the teacher's steps an epoch; `"epochs"`: no common count."""
    skip: list[list[ArmName]] = []
    """Omit each grid point that has all the levels in one of these lists."""
    test_sets: list[str] = []
    """Score only these treebanks. If empty, all test sets of the languages."""
    cross_validate: list[str] = []
    """Treebanks whose pooled sentences are split into folds, and scored instead."""
    folds: int = Field(default=10, ge=2, le=MAX_FOLDS)
    """The number of cross-validation folds."""
    input: Literal["words", "text"] = "words"
    """Score on gold words, or on running text that the pipeline segments."""
    curve_points: NonNegativeInt = 10
    """How many times a model in training is scored on the languages' test sets."""
    other_words: Limit | Literal[0] = "all"
    """The sample size of each other language's test set; 0 scores none."""
    metric: Literal["LAS", "UAS"] = "LAS"
    """The metric of the verdicts."""
    paper: Literal["none", "mao-2.3", "mao-2.13", "aquino"] = "none"
    """The paper whose published scores the report shows beside the run's."""

    @model_validator(mode="after")
    def _check_student_languages(self) -> Self:
        if not (self.together or self.alone):
            raise ValueError("together = false requires at least one language in alone")
        return self


class EvidenceSettings(Settings):
    """A class in the user's Python file, whose arc scores are added to those of the method."""

    python_file: str
    class_name: str
    weight: PositiveFloat = 1
    options: dict[str, JsonValue] = {}


class Arm(Settings):
    """One system of an experiment: a recipe, and its student's additional training data."""

    recipe: str | None = None
    """Another recipe to start from. Of its `[experiment]`, only `updates` and `zero_shot` apply."""
    set: dict[str, Any] = {}
    """Settings that differ from the recipe's."""
    student: list[StudentDataSource] | Literal["none"] = ["synthetic"]
    """The student's data besides the source treebanks; `"none"` scores the teacher."""
    teacher: ArmName | None = None
    """An earlier arm, whose student with the largest amount is this arm's teacher."""
    predictions: dict[str, str] = {}
    """Another parser's output files by treebank, to score instead of a model."""
    treebanks: dict[str, str] = {}
    """Your own synthetic treebanks by language, instead of a method's trees."""
    evidence: EvidenceSettings | None = None
    """Your own arc scores: `python_file`, `class_name`, `weight` and `options`."""
    factors: dict[str, str] = {}
    """The arm's level of each regression factor, as in `{ architecture = "stanza" }`."""


# Maps each factor to its levels, and each level to its recipe overrides.
Grid = dict[ArmName, dict[ArmName, dict[str, Any]]]


ConstituentOrder = Literal["SOV", "SVO", "VSO", "VOS", "OSV", "OVS"]


class MorphSettings(Settings):
    """Training data augmentation by constituent reordering and cropping."""

    orders: list[ConstituentOrder] = []
    """The orders of subject, verb and object to generate."""
    without_object: bool = False
    """Also reorder clauses that have a subject and no object."""
    crop: bool = False
    """Keep the predicate with one `nsubj`, `obj`, `iobj` or `obl` at a time."""
    inversion_markers: list[Annotated[str, Field(pattern=r"^\S+$")]] = []
    """Spellings of a particle that follows only a preverbal subject, like Tagalog `ay`."""
    inversion_relation: Annotated[str, Field(pattern=r"^[a-z]+(:[a-z]+)?$")] = "discourse"
    """The relation of an inserted marker to the verb."""

    @model_validator(mode="after")
    def _check_orders(self) -> Self:
        if self.without_object and not self.orders:
            raise ValueError("without_object needs orders, which is empty")
        return self

    @property
    def is_enabled(self) -> bool:
        return bool(self.orders) or self.crop


SegmenterName = Literal["auto", "rules", "punkt", "trained", "thai"]
ColumnSource = Literal["model", "analyser", "input"]

# Signs without separators, or a table of them by language.
Signs = str | dict[str, str]

WORD_COLUMNS = ("lemma", "upos", "feats")


class PipelineSettings(Settings):
    """The segmenter, the analyser, and the source of each output column."""

    segmenter: SegmenterName = "auto"
    """What splits raw text into sentences, tokens and words."""
    letters: Signs = ""
    """Signs that are letters anywhere in a word: `"+'"`, or by language, `{ hch = "+" }`."""
    non_letters: Signs = ""
    """Signs that are never part of a word, in the same form."""
    analyser: str = ""
    """The path of a rule file, which is copied into the model, or the bundled `tagalog`."""
    lemma: ColumnSource = "model"
    """The source of LEMMA. The model's value is used where the source has none."""
    upos: ColumnSource = "model"
    """The source of UPOS. It affects the tree only with `model.upos_input = "gold"`."""
    feats: ColumnSource = "model"
    """The source of FEATS. In the input, `_` is a value if the word has a UPOS."""
    tree: Literal["model", "input"] = "model"
    """The source of HEAD and DEPREL. An input tree must be complete or absent."""

    def get_columns_from(self, source: ColumnSource) -> list[str]:
        return [column for column in WORD_COLUMNS if getattr(self, column) == source]

    @property
    def is_language_specific(self) -> bool:
        """Whether a setting other than the letters, which each language has, is not the default."""
        return bool(self.model_dump(exclude_defaults=True, exclude={"letters", "non_letters"}))

    @model_validator(mode="after")
    def _check_analyser(self) -> Self:
        if not self.analyser and (columns := self.get_columns_from("analyser")):
            raise ValueError(
                f'{columns[0]} = "analyser" requires pipeline.analyser, which is empty'
            )
        return self


Backend = Literal["auto", "horovod", "torch"]
Method = Literal["self", "unsup", "graft"]
StatisticalAligner = Literal["hmm", "eflomal"]
EncoderAligner = Literal["argmax", "itermax", "match"]


class DataSettings(Settings):
    """The training treebanks of the data directory, and the sample size of each."""

    treebanks: list[str] | Literal["all"] = "all"
    """Names like `"Welsh-CCG"`. An absent one is replaced within its language, or skipped."""
    dev_fallback: bool = False
    """Train on the dev set of a named source treebank that has no training set."""
    withhold: list[str] = []
    """Languages that are never used for training or for selecting an epoch."""
    words_per_treebank: Limit = "all"
    """The size of a seeded sample of each training set."""
    neighbours: NonNegativeInt = 0
    """Add a treebank for this many of each target language's nearest languages."""
    neighbour_weight: PositiveFloat = 1
    """Multiplies the sample size of the neighbours' and the targets' own treebanks."""
    dev_words_per_treebank: Limit = "all"
    """The size of a seeded sample of each dev set."""
    least_confidence: Proportion = 0
    """A synthetic arc with a lower `Confidence` is treated as missing."""
    tags_only: bool = False
    """Train only a tagger, and ignore any trees."""
    vectors: str = ""
    """A file of static word vectors in fastText's text format, of at most 4,096 dimensions."""
    vector_words: Limit = 200_000
    """The number of words to keep from the start of that file."""
    custom_labels: list[Literal["upos", "feats", "deprel"]] = []
    """Columns that may have labels outside UD and SUD."""


class ModelSettings(Settings):
    """The parser architecture. A continued model keeps its own, except for `ud_constraints`."""

    encoder: str = defaults.MBERT
    """A Hub model ID, a directory, or `"auto"` to select one for each language."""
    auto_encoders: list[str] = Field(default=[*defaults.AUTO_ENCODERS], min_length=1)
    """The candidates for `"auto"`, each with a `tokenizer.json`. `train` takes the first."""
    transliterate: bool = True
    """Read a word in ASCII if the vocabulary lacks one of its letters; unify apostrophes."""
    layers: Limit = "all"
    """Truncate the encoder to this many layers."""
    arc_size: PositiveInt = 768
    """The hidden size of the biaffine arc scorer."""
    relation_size: PositiveInt = 256
    """The hidden size of the biaffine relation scorer."""
    distance_bias: bool = False
    """Learn a score for the distance and direction of each head."""
    decoder: Decoder = "mst"
    """`"mst"` finds the best tree, and `"eisner"` the best projective one."""
    ud_constraints: bool = False
    """Make parses and the trees of `graft` pass level 3 of the UD validator."""
    parser: Literal["graph", "arc-standard", "arc-eager"] = "graph"
    """A graph-based parser, or a transition-based one."""
    stanza_terms: bool = False
    """Add Stanza's terms for word order and distance to a graph-based parser."""
    upos_input: Literal["none", "predicted", "gold"] = "none"
    """The parser also reads its own predicted tags, or the input's gold ones."""
    sentence_embedding: bool = False
    """The parser also reads the encoder's first token."""
    super_tokens: bool = False
    """The parser also reads convolutions over spans of 2 to 5 words."""

    @model_validator(mode="after")
    def _check_stanza_terms(self) -> Self:
        if self.stanza_terms and self.parser != "graph":
            raise ValueError(f'stanza_terms = true requires parser = "graph", not "{self.parser}"')
        return self


class DropoutSettings(Settings):
    input_mask: Proportion = 0.2
    """The probability that a subword is replaced by the mask token."""
    encoder: Proportion = 0.15
    """The dropout inside the encoder."""
    layer: Proportion = 0.1
    """The probability that a layer is dropped from a task's weighted sum of layers."""
    layer_output: Proportion = 0.5
    """The dropout on the layers' output."""
    parser: Proportion = 0.5
    """The dropout in the biaffine scorers."""


class TrainingSettings(Settings):
    epochs: PositiveInt = 80
    """The number of passes over the data."""
    batch_subwords: PositiveInt = 3200
    """The global batch size, including padding, on any number of ranks."""
    temperature: PositiveFloat = 1.0
    """Treebanks are sampled in proportion to size ^ (1 / temperature)."""
    head_rate: PositiveFloat = 1e-3
    """The learning rate of the task heads."""
    encoder_rate: PositiveFloat = 4e-5
    """The learning rate of the encoder."""
    schedule: Literal["linear", "udify"] = "linear"
    """Linear decay to zero, or UDify's inverse square root."""
    warmup_epochs: NonNegativeFloat = 0.1
    """The length of the learning-rate warm-up, which follows `frozen_epochs`."""
    frozen_epochs: NonNegativeFloat = 1
    """The encoder is frozen for this many epochs."""
    frozen_layers: NonNegativeInt = 0
    """Freeze this many of the lowest layers, and all embeddings."""
    freeze_embeddings: bool = False
    """Freeze the word embeddings."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    label_smoothing: Proportion = 0.03
    """The label smoothing of the taggers."""
    keep: Literal["best", "last"] = "best"
    """Keep the epoch with the best dev scores, or the last."""
    initial_share: Proportion = 0
    """The weight of the initial model in a final parameter average, against forgetting."""


class MachineSettings(Settings):
    """Execution settings, which may change when a run resumes."""

    backend: Backend = "auto"
    """What sums the gradients. `"auto"` is Horovod if it is built, or else torch."""
    precision: Precision = "auto"
    """`"auto"` is bf16 where supported, fp16 on other GPUs, and int16 products on AVX2."""
    pass_subwords: PositiveInt = 3200
    """The micro-batch size on one rank. Lower it if memory runs out."""
    checkpoint_minutes: NonNegativeFloat = 10
    """The time between checkpoints."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard."""


class TextSettings(Settings):
    """The layout, filtering and sampling of raw text."""

    layout: Literal["auto", "text", "tokens", "paragraphs", "prose"] = "auto"
    """The meaning of a line break in raw text, as for `udgraft parse --format`."""
    min_words: PositiveInt = 3
    """Shorter sentences are dropped."""
    max_words: PositiveInt = 50
    """Longer sentences are dropped."""
    fit_sentences: Limit = "all"
    """The number of sentences that the teacher parses for EM."""
    drop_leaks: bool = True
    """Drop text that overlaps a dev or test sentence."""

    @model_validator(mode="after")
    def _check_length_range(self) -> Self:
        if self.min_words > self.max_words:
            raise ValueError(f"min_words ({self.min_words}) exceeds max_words ({self.max_words})")
        return self


class LexiconSettings(Settings):
    """Translation embeddings for the aligned words of a language that the encoder lacks."""

    max_words: NonNegativeInt = 0
    """The maximum number of a language's words that get one; 0 disables them."""
    min_links: PositiveFloat = 1.2
    """The expected number of alignment links that a word needs."""
    max_agreement: float = Field(default=0.5, ge=0, le=1)
    """Skip a language if the encoder finds at least this fraction of the aligner's links."""


class EmSettings(Settings):
    iterations: NonNegativeInt = defaults.EM_ITERATIONS
    """The number of EM iterations; 0 only initializes the counts."""
    start: Literal["trees", "random"] = defaults.EM_START
    """Initialize the counts from the teacher's trees, or randomly."""
    smoothing: NonNegativeFloat = defaults.EM_SMOOTHING
    """The weight of the back-off to unigrams, in arcs."""
    held_out: Proportion = defaults.EM_HELD_OUT
    """The fraction of sentences that is scored but not trained on."""


class AugmentSettings(Settings):
    method: Method = "graft"
    """Which sources of evidence make the synthetic trees."""
    sentences: PositiveInt = 1000
    """The number of trees for each language."""
    bigram_weight: NonNegativeFloat = 0.3
    """The weight of the bigram model in `graft`. The teacher's is 1."""
    order_weight: NonNegativeFloat = 0
    """The weight of the word-order model in `graft`."""
    projection_weight: NonNegativeFloat = 7.0
    """The weight of the projected trees in `graft`; 0 disables projection."""
    infer_labels: bool = False
    """Give a language only the features, subtypes and lemmas that its text supports."""

    @property
    def uses_em(self) -> bool:
        return self.method != "self"

    @property
    def uses_projection(self) -> bool:
        return self.method == "graft" and self.projection_weight > 0


class ProjectionSettings(Settings):
    """The word alignment of parallel text for the `graft` method."""

    most_aligned: PositiveInt = 30_000
    """The maximum number of parallel sentences to align."""
    sources: PositiveInt = 3
    """The maximum number of translations of one sentence."""
    aligner: StatisticalAligner = "hmm"
    """The statistical aligner."""
    encoder_aligner: EncoderAligner | Literal["none"] = "itermax"
    """The SimAlign method that adds links from the teacher's encoder."""


class StudentSettings(Settings):
    """The student's initial weights, and its overrides of `data` and `training`."""

    start: Literal["teacher", "encoder"] = "encoder"
    """Continue from the teacher, or train from the pretrained encoder."""
    data: dict[str, Any] = {}
    """Keys of `[data]` that differ for the student."""
    training: dict[str, Any] = {}
    """Keys of `[training]` that differ. They take precedence over `--set training.KEY`."""


class DistillSettings(Settings):
    """The text and the encoder of the small model that `udgraft distill` trains."""

    sentences: int = Field(default=25_000, ge=2)
    """The maximum number of sentences that the large model parses."""
    subwords: PositiveInt = 50_000
    """The number of embedding rows to keep. A BPE encoder keeps all."""
    embedding_size: PositiveInt = 128
    """The number of principal components kept of those embeddings."""
    lstm_size: PositiveInt = 128
    """The hidden size of each direction of the BiLSTM."""
    layers: PositiveInt = 3
    """The number of BiLSTM layers."""
    step_factor: PositiveFloat = 14
    """All epochs together take about this many steps times the square root of the word count."""
    soft_weight: float = Field(default=0.7, ge=0, le=1)
    """The weight of the large model's probabilities in the loss, against its best labels."""


class Recipe(Settings):
    name: str = "default"
    seed: NonNegativeInt = defaults.SEED
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    dropout: DropoutSettings = DropoutSettings()
    training: TrainingSettings = TrainingSettings()
    machine: MachineSettings = MachineSettings()
    text: TextSettings = TextSettings()
    adapt: AdaptSettings = AdaptSettings()
    lexicon: LexiconSettings = LexiconSettings()
    em: EmSettings = EmSettings()
    augment: AugmentSettings = AugmentSettings()
    projection: ProjectionSettings = ProjectionSettings()
    student: StudentSettings = StudentSettings()
    distill: DistillSettings = DistillSettings()
    pipeline: PipelineSettings = PipelineSettings()
    morph: MorphSettings = MorphSettings()
    experiment: ExperimentSettings = ExperimentSettings()
    arms: dict[ArmName, Arm] = {}
    grid: Grid = {}

    @model_validator(mode="after")
    def _check_tagger_input(self) -> Self:
        if self.data.tags_only and self.model.upos_input != "none":
            raise ValueError(
                'data.tags_only = true requires model.upos_input = "none", '
                f'not "{self.model.upos_input}"'
            )
        return self

    def resolve_auto_encoder(self, name: str | None = None) -> Recipe:
        """Return this recipe with an "auto" encoder replaced by `name`, or the first candidate."""
        if self.model.encoder != defaults.AUTO_ENCODER:
            return self
        changes = {"encoder": name or self.model.auto_encoders[0]}
        return self.model_copy(update={"model": self.model.model_copy(update=changes)})

    def list_encoders(self) -> list[str]:
        """Return the encoders that a run of this recipe may need."""
        is_auto = self.model.encoder == defaults.AUTO_ENCODER
        return self.model.auto_encoders if is_auto else [self.model.encoder]

    def derive_student_recipe(self) -> Recipe:
        """Return this recipe with the `student.data` and `student.training` overrides applied."""
        fields = self.model_dump()
        fields["data"] |= self.student.data
        fields["training"] |= self.student.training
        return Recipe.model_validate(fields)
