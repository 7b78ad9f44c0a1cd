"""The `project` workflows: word alignment and tree projection for the files that a user names."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import batched, chain
from pathlib import Path
from typing import Literal, cast, get_args

import numpy as np

from udgraft.augment.methods import decode_trees
from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.errors import InputError
from udgraft.io.files import read_lines, write_text
from udgraft.io.logging import format_line_numbers, log_warning, logger, track_progress
from udgraft.parser.batching import check_sentence_length
from udgraft.parser.device import choose_device
from udgraft.parser.encoder import Encoder
from udgraft.parser.metadata import load_pipeline, read_model_metadata
from udgraft.parser.optimization import optimize_for_inference
from udgraft.parser.predictor import ParseResult, Predictor
from udgraft.projection import simalign
from udgraft.projection.aligners import (
    MIN_HARD_LINK_SCORE,
    MIN_TRAINING_PAIRS,
    align_statistically,
    combine_alignments,
    rank_by_coverage,
)
from udgraft.projection.alignment import (
    AlignmentMatrix,
    SentencePair,
    compute_coverage,
    format_alignment,
    parse_alignment,
)
from udgraft.projection.apertium import Lexicon, apply_readings, get_readings, load_lexicon
from udgraft.projection.copying import copy_tree
from udgraft.projection.corpora import read_reference
from udgraft.projection.screening import DROP_REASONS, Defect, find_defects, log_defects
from udgraft.projection.votes import DelexicalizedLabeller, Translation, VotingProjector
from udgraft.runs.defaults import ParsingPrecision
from udgraft.runs.recipe import AugmentSettings, ModelSettings, StatisticalAligner
from udgraft.text.corpora import find_raw_text
from udgraft.text.offsets import BLANK_LINES_BEFORE_KEY
from udgraft.text.parallel import parse_parallel_filename, zip_parallel_lines
from udgraft.text.pipeline import Pipeline
from udgraft.text.reading import InputFormat, read_parallel_side
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.labels import find_non_ud_relations
from udgraft.treebank.sentence import Row, Sentence
from udgraft.treebank.structure import validate_tree
from udgraft.workflows.parse import load_predictor

Side = list[Sentence | None]  # None is a blank line.
PairsByRow = dict[int, SentencePair]
AlignmentsByRow = dict[int, AlignmentMatrix]
ProjectionMethod = Literal["graft", "copy", "vote"]
TranslatedSentence = tuple[Sentence, list[Translation]]

GRAFT_CHUNK_SENTENCES = 500
# Above this fraction of unknown non-UD relations, a source uses another annotation scheme.
MAX_UNKNOWN_RELATION_FRACTION = 0.05


@dataclass
class Aligner:
    """A combination of alignment `methods`: by default itermax, and hmm with enough pairs."""

    methods: Sequence[str] = ()
    encoder_name: str | None = None
    layer: int | None = None
    precision: ParsingPrecision = "auto"
    loaded_encoder: Encoder | None = None  # A parser's encoder, used unless `encoder_name` is set.

    def align_pairs(
        self, pairs: Sequence[SentencePair], drop_weak_links: bool = False
    ) -> list[AlignmentMatrix]:
        """Return each pair's alignment. `drop_weak_links` is ignored for one SimAlign method."""
        is_trainable = len(pairs) >= MIN_TRAINING_PAIRS
        methods = self.methods or (("hmm", "itermax") if is_trainable else ("itermax",))
        logger.info("Aligning %s pairs by %s.", f"{len(pairs):,}", " and ".join(methods))
        is_simalign_only = len(methods) == 1 and methods[0] in simalign.METHODS
        min_score = MIN_HARD_LINK_SCORE if drop_weak_links and not is_simalign_only else 0
        alignments = []
        with track_progress("Aligning", len(pairs)) as advance:
            outputs = [self._run_method(method, pairs) for method in methods]
            for alignment in map(combine_alignments, zip(*outputs, strict=True)):
                alignments.append(np.where(alignment < min_score, 0, alignment))
                advance(1)
        return alignments

    def _run_method(self, method: str, pairs: Sequence[SentencePair]) -> Iterable[AlignmentMatrix]:
        if method in get_args(StatisticalAligner):
            return align_statistically(pairs, cast(StatisticalAligner, method))
        encoder = self._encoder
        if self.layer and self.layer > encoder.layer_count:
            raise InputError(f"no --layer {self.layer}: the encoder has {encoder.layer_count}")
        return simalign.align_with_encoder(pairs, encoder, method, self.layer or simalign.LAYER)

    @cached_property
    def _encoder(self) -> Encoder:
        if self.loaded_encoder and not self.encoder_name:
            return self.loaded_encoder
        device, name = choose_device(SINGLE_PROCESS), self.encoder_name or ModelSettings().encoder
        encoder = Encoder.load(name, max_layer_count=self.layer or simalign.LAYER)
        encoder.enable_transliteration()
        optimize_for_inference(encoder.to(device), self.precision)
        return encoder


@dataclass(frozen=True)
class ProjectionRequest:
    """The arguments of `udgraft project trees`."""

    target: Path
    sources: Sequence[Path]
    method: ProjectionMethod
    aligner: Aligner
    links: Sequence[Path] = ()  # a Pharaoh file for each source, used instead of `aligner`
    parser: Path | None = None  # for the sources that have no trees
    teacher: Path | None = None  # for the target
    analyser: Path | None = None
    labelled: Sequence[Path] = ()  # treebanks for `vote`'s labeller, used instead of the sources
    best: int | None = None
    input_format: InputFormat = "auto"

    @property
    def input_paths(self) -> list[Path]:
        models = (
            path for model in (self.parser, self.teacher) if model for path in model.rglob("*")
        )
        paths = [self.target, *self.sources, *self.links, *self.labelled, self.analyser, *models]
        return [path for path in paths if path]


def align_files(
    source: Path,
    target: Path,
    output: Path,
    aligner: Aligner,
    input_format: InputFormat = "auto",
    scores: bool = False,
) -> None:
    """Write a Pharaoh line to `output` for each input line. A skipped pair's line is empty."""
    sides = _read_sides([target, source], input_format)
    (pairs,) = _select_pairs([target, source], sides)
    alignments = aligner.align_pairs([*pairs.values()], drop_weak_links=not scores)
    lines = dict(zip(pairs, (format_alignment(a, scores) for a in alignments), strict=True))
    with write_text(output) as file:
        file.writelines(f"{lines.get(row, '')}\n" for row in range(len(sides[0])))


def project_trees(request: ProjectionRequest) -> list[TranslatedSentence]:
    """Validate all inputs, and return each projected tree with the translations that it used."""
    paths = [request.target, *request.sources]
    pipeline = load_pipeline(request.teacher) if request.teacher else None
    targets, *sides = _read_sides(paths, request.input_format, pipeline)
    for path, side in zip(request.sources, sides, strict=True):
        _validate_source(path, side, request)
    source_pairs = _select_pairs(paths, [targets, *sides])
    forms = (form for sentence in targets if sentence for form in sentence.forms)
    lexicon = load_lexicon(request.analyser, forms) if request.analyser else {}
    labelled_trees = [*chain(*map(read_conllu, request.labelled))]
    for tree in labelled_trees:
        validate_tree(tree)

    @cache
    def get_predictor(model: Path | None) -> Predictor | None:
        precision = request.aligner.precision
        return load_predictor(model, SINGLE_PROCESS, precision=precision) if model else None

    teacher, parser = get_predictor(request.teacher), get_predictor(request.parser)
    alignments = _align_sources(request, source_pairs, len(targets), teacher or parser)
    rows = _select_best_covered(alignments, targets, request.best)
    translations = [
        _build_translations(side, {row: by_row[row] for row in rows if row in by_row}, parser)
        for side, by_row in zip(sides, alignments, strict=True)
    ]
    corpus = [
        (_strip_annotation(sentence), [by_row[row] for by_row in translations if row in by_row])
        for row in rows
        if (sentence := targets[row])
    ]
    if request.method == "vote":
        trees = _project_by_voting(corpus, labelled_trees)
    elif request.method == "copy":
        trees = _project_by_copying(corpus, teacher, lexicon)
    else:
        assert teacher is not None
        trees = _project_by_grafting(corpus, teacher)
    projected = [(tree, sources) for tree, (_, sources) in zip(trees, corpus, strict=True)]
    for tree, _ in projected:
        apply_readings(tree.words, lexicon)
    return projected


def read_alignments(path: Path, pairs: PairsByRow, row_count: int) -> list[AlignmentMatrix]:
    """Return the alignments of `pairs` from a Pharaoh file that has a line for each row."""
    lines = [line.removeprefix("\ufeff") for line in read_lines(path)]
    if len(lines) <= max(pairs) or any(map(str.strip, lines[row_count:])):
        raise InputError(f"has {len(lines):,} lines, but the text has {row_count:,}", path)
    alignments = []
    for row, pair in pairs.items():
        try:
            alignments.append(parse_alignment(lines[row], pair.shape))
        except ValueError as error:
            raise InputError(str(error), path, row + 1) from error
    return alignments


def _read_sides(
    paths: Sequence[Path], input_format: InputFormat, pipeline: Pipeline | None = None
) -> list[Side]:
    """Return the equally long sides in `paths`. `pipeline` segments the first, the target."""
    sides = [read_parallel_side(paths[0], input_format, pipeline)]
    sides += [read_parallel_side(path, input_format) for path in paths[1:]]
    rows = [*zip_parallel_lines(paths, sides)]
    if not any(map(any, rows)):
        raise InputError("contains no sentences", paths[0])
    for sentence in filter(None, chain(*rows)):
        check_sentence_length(sentence)
    return [[*side] for side in zip(*rows, strict=True)]


def _select_pairs(paths: Sequence[Path], sides: Sequence[Side]) -> list[PairsByRow]:
    """Return each source's pairs that pass screening, and log the others.

    Raise `InputError` if a source has none. `paths` and `sides` start with the target.
    """
    texts = [
        [s.get_comment("text") or " ".join(s.forms) if s else "" for s in side] for side in sides
    ]
    all_defects = find_defects(zip(*texts, strict=True), len(texts[0]), _find_reference(paths[0]))
    source_pairs = []
    for path, side, defects in zip(paths[1:], sides[1:], all_defects, strict=True):
        if path.resolve() == paths[0].resolve():  # Projecting a file onto itself is deliberate.
            defects[defects != Defect.BLANK] = Defect.NONE
        if blank_lines := (np.flatnonzero(defects == Defect.BLANK) + 1).tolist():
            summary = f"{len(blank_lines):,} ({format_line_numbers(blank_lines)})"
            log_warning(f"pairs skipped for a blank side: {summary}", path)
        line_numbers = [[(s and s.line) or 0 for s in sentences] for sentences in (sides[0], side)]
        log_defects(defects, [paths[0], path], line_numbers)
        if defects.all():
            reason = DROP_REASONS[Defect(int(np.bincount(defects).argmax()))]
            raise InputError(f"no usable pair with {paths[0]}: the pairs {reason}", path, 1)
        rows = enumerate(zip(sides[0], side, defects, strict=True))
        source_pairs.append(
            {row: SentencePair(t.forms, s.forms) for row, (t, s, d) in rows if t and s and not d}
        )
    return source_pairs


def _find_reference(target: Path) -> list[str]:
    """Return raw text in the language of `target`, if it is a corpus in a data directory."""
    if target.absolute().parent.name == "parallel" and (side := parse_parallel_filename(target)):
        with suppress(InputError):
            return read_reference(find_raw_text(target.absolute().parents[1], side[1]))
    return []


def _has_trees(side: Side) -> bool:
    return any(word.head is not None for sentence in side if sentence for word in sentence.words)


def _validate_source(path: Path, side: Side, request: ProjectionRequest) -> None:
    """Raise `InputError` unless `side` can be parsed, or has trees that the method can project."""
    if not _has_trees(side):
        if request.parser is None:
            raise InputError(
                "has no trees; give a parsed CoNLL-U file, or --model to parse it", path
            )
        return
    for sentence in filter(None, side):
        validate_tree(sentence)
    if request.method == "graft" and request.teacher:
        relations = [word.deprel for sentence in filter(None, side) for word in sentence.words]
        teacher_relations = read_model_metadata(request.teacher).labels["deprel"]
        unknown = {*find_non_ud_relations(relations)} - {*teacher_relations}
        if sum(map(unknown.__contains__, relations)) > MAX_UNKNOWN_RELATION_FRACTION * len(
            relations
        ):
            message = (
                f"has non-UD relations that the teacher lacks ({', '.join(sorted(unknown)[:5])})"
            )
            raise InputError(f"{message}; use --method vote or copy to keep them", path)


def _align_sources(
    request: ProjectionRequest,
    source_pairs: list[PairsByRow],
    row_count: int,
    predictor: Predictor | None,
) -> list[AlignmentsByRow]:
    """Return each source's alignments, from `request.links` or else from `request.aligner`."""
    aligner = replace(
        request.aligner, loaded_encoder=predictor.model.encoder if predictor else None
    )
    source_alignments = []
    for index, pairs in enumerate(source_pairs):
        if request.links:
            alignments = read_alignments(request.links[index], pairs, row_count)
        else:
            alignments = aligner.align_pairs([*pairs.values()], request.method == "copy")
        source_alignments.append(dict(zip(pairs, alignments, strict=True)))
    return source_alignments


def _select_best_covered(
    alignments: list[AlignmentsByRow], targets: Side, max_count: int | None
) -> list[int]:
    """Return the sorted indices of up to `max_count` rows with the best total coverage."""
    rows = sorted({*chain(*alignments)})
    coverages = [sum(compute_coverage(a[row]) for a in alignments if row in a) for row in rows]
    lengths = [len(sentence.words) for row in rows if (sentence := targets[row])]
    return sorted(rows[index] for index in rank_by_coverage(coverages, lengths)[:max_count])


def _strip_annotation(sentence: Sentence) -> Sentence:
    """Return a copy of `sentence` with only the ID, FORM and MISC of its words and tokens."""
    rows = [Row(r.id, r.form, misc=r.misc) for r in sentence.rows if r.is_word or r.span]
    comments = [comment for comment in sentence.comments if BLANK_LINES_BEFORE_KEY not in comment]
    return replace(sentence, rows=rows, comments=comments)


def _build_translations(
    side: Side, alignments: AlignmentsByRow, parser: Predictor | None
) -> dict[int, Translation]:
    """Return the translation of each row in `alignments`, parsing `side` if it has no trees."""
    sentences = [sentence for row in alignments if (sentence := side[row])]
    if parser is None or _has_trees(side):
        translations = map(Translation.from_tree, sentences, alignments.values(), strict=True)
    else:
        results = _parse_with_progress(sentences, parser, "Parsing translations")
        translations = map(Translation.from_parse_result, results, alignments.values(), strict=True)
    return dict(zip(alignments, translations, strict=True))


def _parse_with_progress(
    sentences: list[Sentence], parser: Predictor, task: str
) -> Iterator[ParseResult]:
    with track_progress(task, len(sentences)) as advance:
        for result in parser.parse_with_scores(sentences):
            yield result
            advance(1)


def _project_by_grafting(
    corpus: list[TranslatedSentence], teacher: Predictor
) -> Iterator[Sentence]:
    results = _parse_with_progress([sentence for sentence, _ in corpus], teacher, "Projecting")
    items = zip(results, (translations for _, translations in corpus), strict=True)
    for chunk in batched(items, GRAFT_CHUNK_SENTENCES, strict=False):
        chunk_results, groups = zip(*chunk, strict=True)
        yield from decode_trees(
            chunk_results,
            None,
            AugmentSettings(),
            teacher.decoder,
            groups,
            is_constrained=teacher.model.settings.ud_constraints,
        )


def _project_by_voting(
    corpus: list[TranslatedSentence], labelled_trees: list[Sentence]
) -> Iterator[Sentence]:
    source_trees = (source.sentence for _, translations in corpus for source in translations)
    projector = VotingProjector(corpus, DelexicalizedLabeller(labelled_trees or source_trees))
    return (projector.project_tree(*item) for item in corpus)


def _project_by_copying(
    corpus: list[TranslatedSentence], tagger: Predictor | None, lexicon: Lexicon
) -> Iterator[Sentence]:
    """Yield copied trees. The target's tags come from `lexicon`, or else from `tagger`."""
    sentences = [sentence for sentence, _ in corpus]
    tagged_sentences = tagger.parse(sentences) if tagger else sentences
    for tagged, (sentence, translations) in zip(tagged_sentences, corpus, strict=True):
        tags = [
            readings[0].upos if (readings := get_readings(word.form, lexicon)) else word.upos
            for word in tagged.words
        ]
        yield copy_tree(sentence, translations[0], tags)
