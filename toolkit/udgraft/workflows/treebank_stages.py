"""The stages that run a teacher on a language's text, and the graph of its synthetic treebank."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from udgraft.augment.assessment import assess_teacher
from udgraft.augment.custom_evidence import EvidenceReference
from udgraft.data.word_lists import add_listed_translations
from udgraft.errors import InputError
from udgraft.io.files import read_json, read_lines
from udgraft.io.logging import logger
from udgraft.parser.metadata import read_model_metadata
from udgraft.projection.corpora import WordListFiles, read_reference, read_translation_weights
from udgraft.runs.recipe import Recipe
from udgraft.runs.records import Json
from udgraft.text.filtering import normalize_for_deduplication
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.languages import Language
from udgraft.treebank.review import add_checksum
from udgraft.treebank.sentence import Sentence
from udgraft.workflows import costs
from udgraft.workflows.graph import (
    PathIdentifier,
    Stage,
    StageContext,
    StageGraph,
    select_settings,
)
from udgraft.workflows.label_stage import add_label_stage
from udgraft.workflows.text_stages import (
    ALIGNMENTS_FILE,
    EM_TEXT_FILE,
    GLOSSES_FILE,
    TRANSLATED_FILE,
    UNLABELLED_FILE,
    TargetData,
    add_alignment_stage,
    add_language_stage,
    add_text_stage,
)

if TYPE_CHECKING:
    from udgraft.augment.methods import EmModels
    from udgraft.parser.encoder import Encoder
    from udgraft.parser.predictor import Predictor

PARSED_FILE, ARC_SCORES_FILE = "parsed.conllu", "arc-scores.npy"
BIGRAM_FILE = "bigram.safetensors"
LEXICON_FILE = "lexicon.safetensors"
AGREEMENT_SENTENCES = 60
# The word order model has only a few thousand parameters.
MAX_WORD_ORDER_SENTENCES = 5000


class TeacherStage(Stage, frozen=True):
    """A stage in which all ranks run the teacher."""

    resource_class = "node"
    unhashed_fields = {"raw_text"}

    language: str
    teacher: Path
    lexicon: Path | None = None
    raw_text: Path  # for the cost estimate

    def load_teacher(self, context: StageContext) -> Predictor:
        """Return the teacher, with `lexicon` added to its encoder."""
        from udgraft.training.lexicon import load_lexicon
        from udgraft.workflows.parse import load_predictor

        precision = self.recipe.machine.precision

        def create_cache_entry() -> tuple[Predictor, dict[str, Path]]:
            return load_predictor(self.teacher, context.process_group, precision=precision), {}

        teacher, added_lexicons = context.get_cached((self.teacher, precision), create_cache_entry)
        if added_lexicons.get(self.language, self.lexicon) != self.lexicon:  # Another arm's.
            context.cache.clear()
            return self.load_teacher(context)
        if self.lexicon and self.language not in added_lexicons:
            teacher.model.encoder.add_lexicon(self.language, *load_lexicon(self.lexicon))
            added_lexicons[self.language] = self.lexicon
        return teacher

    def map_sentences[R](
        self,
        context: StageContext,
        function: Callable[[list[Sentence]], Iterable[R]],
        read_sentences: Callable[[], Iterator[Sentence]],
        action: str,
        estimate_count: Callable[[], int] | None = None,
    ) -> Iterator[R]:
        """Apply `function` to chunks of sentences on all ranks, and yield results on rank zero.

        Without `estimate_count`, the sentences are read twice, to report the progress.
        """
        from udgraft.workflows.parse import map_distributed

        process_group, description = context.process_group, f"{self.language}: {action}"
        total = process_group.run_on_rank_zero(
            estimate_count or (lambda: sum(1 for _ in read_sentences()))
        )
        logger.info("%s, %s sentences.", description, f"{total:,}")
        word_count = self.load_teacher(context).chunk_word_count
        return map_distributed(
            function, read_sentences(), word_count, process_group, description, total
        )


class LexiconStage(TeacherStage, frozen=True):
    """Stores translation embeddings, or none if the encoder was pretrained on the language."""

    kind = "lexicon"
    settings = ("lexicon",)
    outputs = (LEXICON_FILE,)

    translated: Path
    alignments: Path
    glosses: Path
    word_lists: list[WordListFiles] = []
    reference: Path | None = None  # raw text, if there are `word_lists`

    def run(self, context: StageContext) -> Json:
        encoder = self.load_teacher(context).model.encoder
        path = context.directory / LEXICON_FILE
        return context.process_group.run_on_rank_zero(partial(self._write_lexicon, encoder, path))

    def _write_lexicon(self, encoder: Encoder, path: Path) -> Json:
        from udgraft.projection.simalign import measure_word_list_agreement
        from udgraft.training.lexicon import compute_translation_embeddings, save_lexicon

        glosses, weights = read_json(self.glosses), read_translation_weights(self.word_lists)
        if self.reference and not glosses:
            text = read_reference(self.reference)
            agreement = measure_word_list_agreement(weights, text, encoder)
        else:
            agreement = self._measure_sentence_agreement(encoder)
        settings = self.recipe.lexicon
        is_unknown = agreement < settings.max_agreement
        glosses = add_listed_translations(glosses, weights) if is_unknown else {}
        words, embeddings = compute_translation_embeddings(encoder, glosses, settings)
        save_lexicon(path, words, embeddings)
        message = (
            "%s: the encoder finds %.0f%% of the word links; %s words get translation embeddings."
        )
        logger.info(message, self.language, 100 * agreement, f"{len(words):,}")
        return {"agreement": agreement, "words": len(words)}

    def _measure_sentence_agreement(self, encoder: Encoder) -> float:
        from udgraft.augment.selection import read_translations
        from udgraft.projection.alignment import SentencePair
        from udgraft.projection.simalign import measure_agreement

        translations = read_translations(self.translated, self.alignments)
        pairs, alignments = [], []
        for sentence in islice(read_conllu(self.translated), AGREEMENT_SENTENCES):
            translation = translations[sentence.get_comment("sent_id") or ""][0]
            pairs.append(SentencePair(sentence.forms, translation.tokens))
            alignments.append(translation.build_alignment(len(sentence.words)))
        return measure_agreement(pairs, alignments, encoder)


class ParseStage(TeacherStage, frozen=True):
    """Stores the teacher's trees and arc scores for the sentences that EM is fitted on."""

    kind = "parse"
    outputs = (PARSED_FILE, ARC_SCORES_FILE)

    sentences: Path

    def run(self, context: StageContext) -> None:
        from udgraft.augment.arc_score_store import save_arc_scores
        from udgraft.workflows.parse import write_on_rank_zero

        teacher, arc_scores = self.load_teacher(context), []

        def parse_chunk(chunk: list[Sentence]) -> Iterator[tuple[Sentence, Any]]:
            for result in teacher.parse_with_scores(chunk, self.language):
                yield result.sentence, result.arc_scores.astype("float16")

        def iterate_trees() -> Iterator[Sentence]:
            read = partial(read_conllu, self.sentences)
            for sentence, scores in self.map_sentences(context, parse_chunk, read, "parsing"):
                arc_scores.append(scores)
                yield sentence

        write_on_rank_zero(context.directory / PARSED_FILE, iterate_trees(), context.process_group)
        save = partial(save_arc_scores, context.directory / ARC_SCORES_FILE, arc_scores)
        context.process_group.run_on_rank_zero(save)

    def estimate_cost(self, graph: StageGraph) -> costs.Cost:
        sentence_count = costs.count_lines([self.raw_text], self.recipe.text.fit_sentences)
        return costs.estimate_parsing_cost(self.recipe, costs.WORDS_PER_SENTENCE * sentence_count)


class EmStage(Stage, frozen=True):
    """Fits the bigram model, starting from the teacher's trees."""

    kind = "em"
    resource_class = "node"
    settings = ("seed", "em")
    outputs = (BIGRAM_FILE,)

    parsed: Path
    arc_scores: Path
    translated: Path | None
    is_guided: bool  # whether the teacher's arc probabilities weight the E-step

    def run(self, context: StageContext) -> None:
        from udgraft.augment.arc_score_store import ArcScoreStore
        from udgraft.em.fit import fit

        # Raw text often repeats the parallel text, whose sentences get trees and stay out of EM.
        translated = read_conllu(self.translated) if self.translated else ()
        excluded = {*map(_normalize_text, translated)}
        mask, lengths = [], []
        for sentence in read_conllu(self.parsed):
            mask.append(not excluded or _normalize_text(sentence) not in excluded)
            lengths.append(len(sentence.words))
        mask = mask if any(mask) else [True] * len(mask)
        indices = [*compress(range(len(lengths)), mask)]
        model = fit(
            compress(read_conllu(self.parsed), mask),
            self.recipe.em,
            seed=self.recipe.seed,
            process_group=context.process_group,
            guides=ArcScoreStore(self.arc_scores, lengths, indices) if self.is_guided else None,
        )
        context.process_group.run_on_rank_zero(lambda: model.save(context.directory / BIGRAM_FILE))


class TreesStage(TeacherStage, frozen=True):
    """Decodes the synthetic treebank from the evidence that `augment.method` uses."""

    kind = "trees"
    version = 2
    settings = ("augment.method", "augment.sentences")

    unlabelled: Path
    translated: Path | None = None
    alignments: Path | None = None
    parsed: Path | None = None
    arc_scores: Path | None = None
    bigram: Path | None = None
    evidence: EvidenceReference | None = None
    inventory: Path | None = None

    def get_key(self, identify: PathIdentifier) -> Json:
        is_graft = self.recipe.augment.method == "graft"
        tables = ("augment", "projection", "model.ud_constraints") if is_graft else ()
        return super().get_key(identify) | select_settings(self.recipe, *tables)

    def get_outputs(self, directory: Path) -> list[Path]:
        return [directory / f"{self.language}.conllu"]

    def check_inputs(self) -> None:
        if self.evidence:
            self.evidence.load_class()

    def run(self, context: StageContext) -> Json:
        from udgraft.augment.methods import generate_trees
        from udgraft.augment.selection import read_translations
        from udgraft.parser.inventory import load_inventories
        from udgraft.workflows.parse import write_on_rank_zero

        inventories = load_inventories(self.inventory) if self.inventory else {}
        teacher = self.load_teacher(context).with_inventories(inventories)
        generate = partial(
            generate_trees,
            teacher=teacher,
            models=self.load_em_models(),
            recipe=self.recipe,
            language=self.language,
        )
        if self.translated and self.alignments:
            translations = read_translations(self.translated, self.alignments)
            generate = partial(generate, translations=translations)
        if self.evidence and self.parsed:
            scorer = self.evidence.create_scorer([*read_conllu(self.parsed)], self.language)
            generate = partial(generate, custom_scorer=scorer)
        (output,), process_group = self.get_outputs(context.directory), context.process_group
        trees = self.map_sentences(
            context, generate, self._read_sentences, "generating trees", self._estimate_tree_count
        )
        tree_count = write_on_rank_zero(output, map(add_checksum, trees), process_group)
        return process_group.run_on_rank_zero(partial(self._summarize_trees, tree_count, teacher))

    def _summarize_trees(self, tree_count: int, teacher: Predictor) -> Json:
        assessment = assess_teacher(teacher, read_conllu(self.unlabelled), self.language)
        return {"trees": tree_count, "assessment": assessment.model_dump()}

    def _estimate_tree_count(self) -> int:
        """Return the length of `_read_sentences` if no sentence is repeated."""
        paths = filter(None, (self.translated, self.unlabelled))
        blank_lines = filter(str.isspace, chain.from_iterable(map(read_lines, paths)))
        return sum(1 for _ in islice(blank_lines, self.recipe.augment.sentences))

    def estimate_cost(self, graph: StageGraph) -> costs.Cost:
        side_count = 2 if self.translated else 1
        sentence_count = costs.count_lines([self.raw_text], self.recipe.augment.sentences)
        word_count = costs.WORDS_PER_SENTENCE * side_count * sentence_count
        return costs.estimate_parsing_cost(self.recipe, word_count)

    def _read_sentences(self) -> Iterator[Sentence]:
        """Yield up to `augment.sentences` distinct sentences, the translated ones first."""
        seen: set[str] = set()
        paths = filter(None, (self.translated, self.unlabelled))
        for sentence in chain.from_iterable(map(read_conllu, paths)):
            if len(seen) == self.recipe.augment.sentences:
                return
            if (text := _normalize_text(sentence)) not in seen:
                seen.add(text)
                yield sentence

    def load_em_models(self) -> EmModels | None:
        """Return the bigram model and the word order model, which is quick to fit again."""
        from udgraft.augment.arc_score_store import ArcScoreStore
        from udgraft.augment.methods import EmModels
        from udgraft.em.model import BigramModel
        from udgraft.em.word_order import WordOrderModel

        if not (self.bigram and self.parsed and self.arc_scores):
            return None
        bigram, settings = BigramModel.load(self.bigram), self.recipe.augment
        if settings.method != "graft" or not settings.order_weight:
            return EmModels(bigram)
        sentences = islice(read_conllu(self.parsed), MAX_WORD_ORDER_SENTENCES)
        tags = [[word.upos for word in sentence.words] for sentence in sentences]
        store = ArcScoreStore(self.arc_scores, [*map(len, tags)], [*range(len(tags))])
        scores = [*map(store.get_log_probabilities, range(len(tags)))]
        return EmModels(bigram, WordOrderModel.fit(tags, scores, settings.order_weight))


def add_treebank_stages(
    graph: StageGraph,
    data: TargetData,
    recipe: Recipe,
    language: Language,
    teacher: Path,
    teacher_languages: set[str],
    evidence: EvidenceReference | None = None,
) -> Path:
    """Add every stage that `augment.method` needs for `language`. Return the treebank's path."""
    code, method = language.code, recipe.augment.method
    text_stage, text = add_text_stage(graph, data, recipe, language)
    paths = {"unlabelled": text / UNLABELLED_FILE}
    shared = {
        "recipe": recipe,
        "language": code,
        "teacher": teacher,
        "raw_text": text_stage.raw_text,
    }
    shared["lexicon"] = add_lexicon_stage(graph, data, recipe, language, teacher, teacher_languages)
    if directory := add_alignment_stage(graph, data, recipe, language, teacher_languages)[1]:
        paths["translated"] = directory / TRANSLATED_FILE
        paths["alignments"] = directory / ALIGNMENTS_FILE
    has_gold = any(map(language.has_alias, teacher_languages))
    infers_labels = recipe.augment.infer_labels and not has_gold
    if recipe.augment.uses_em or evidence or infers_labels:
        parse = ParseStage.model_validate(shared | {"sentences": text / EM_TEXT_FILE})
        directory = add_language_stage(graph, parse, code, "parse")
        paths["parsed"], paths["arc_scores"] = parse.get_outputs(directory)
    if recipe.augment.uses_em:
        em = EmStage(
            recipe=recipe,
            parsed=paths["parsed"],
            arc_scores=paths["arc_scores"],
            translated=paths.get("translated"),
            is_guided=method == "graft",
        )
        paths["bigram"] = add_language_stage(graph, em, code, "EM", f"em {method}") / BIGRAM_FILE
    parsed = paths["parsed"] if infers_labels else None
    inventory = add_label_stage(graph, data, recipe, language, teacher, parsed)
    fields = {"evidence": evidence, "inventory": inventory}
    trees = TreesStage.model_validate(shared | paths | fields)
    label = (
        f"trees {method}{f'+{evidence.class_name}' if evidence else ''} {code} seed{recipe.seed}"
    )
    return trees.get_outputs(graph.add(trees, label, Path(), f"{code} trees"))[0]


def add_lexicon_stage(
    graph: StageGraph,
    data: TargetData,
    recipe: Recipe,
    language: Language,
    teacher: Path,
    teacher_languages: set[str],
) -> Path | None:
    """Add the translation embeddings of `language` for `teacher`, and return their path.

    Return None if `recipe` or the lack of parallel text and word lists rules them out, or if the
    teacher trained on gold trees of the language.
    """
    if not recipe.lexicon.max_words or any(map(language.has_alias, teacher_languages)):
        return None
    alignment, directory = add_alignment_stage(graph, data, recipe, language, teacher_languages)
    if not (directory and (alignment.corpora or alignment.word_lists)):
        return None
    stage = LexiconStage(
        recipe=recipe,
        language=language.code,
        teacher=teacher,
        raw_text=alignment.raw_text,
        translated=directory / TRANSLATED_FILE,
        alignments=directory / ALIGNMENTS_FILE,
        glosses=directory / GLOSSES_FILE,
        word_lists=alignment.word_lists,
        reference=alignment.raw_text if alignment.word_lists else None,
    )
    code, name = language.code, teacher.parent.name if graph.get_producer(teacher) else "teacher"
    label, record_name = f"lexicon {code} seed{recipe.seed}", f"{code} lexicon of {name}"
    return graph.add(stage, label, Path("work", code, name), record_name) / LEXICON_FILE


def check_teacher(model_directory: Path | None, recipe: Recipe) -> None:
    """Raise `InputError` unless the given model, or the one that `recipe` trains, scores arcs."""
    metadata = read_model_metadata(model_directory) if model_directory else None
    if metadata and metadata.distillation:
        raise InputError(
            "a distilled model cannot be a teacher; use its large model", model_directory
        )
    parser = (metadata.settings if metadata else recipe.model).parser
    is_tagger = not metadata.labels["deprel"] if metadata else recipe.data.tags_only
    if is_tagger or parser != "graph":
        reason = "only tags (data.tags_only)" if is_tagger else f"is transition-based ({parser})"
        raise InputError(f"a teacher must score every arc, but this one {reason}", model_directory)


def _normalize_text(sentence: Sentence) -> str:
    return normalize_for_deduplication(sentence.get_comment("text") or "")
