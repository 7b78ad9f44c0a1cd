"""The tree generation methods. Each decodes a weighted sum of arc log-scores."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from udgraft.augment.custom_evidence import ArcScorer
from udgraft.augment.selection import LINK_COMMENT_PREFIX, StoredTranslation
from udgraft.em.model import FIRST_WORD, LEFTWARD, RIGHTWARD, BigramModel
from udgraft.em.word_order import WordOrderModel
from udgraft.parser.predictor import ParseResult, Predictor, score_relations
from udgraft.parser.relations import RelationPredictions, compute_logarithms
from udgraft.projection import simalign
from udgraft.projection.aligners import combine_alignments
from udgraft.projection.alignment import SentencePair
from udgraft.projection.votes import (
    Translation,
    compute_arc_votes,
    compute_relation_votes,
    compute_tag_votes,
)
from udgraft.runs.defaults import Decoder
from udgraft.runs.recipe import AugmentSettings, Method, Recipe
from udgraft.treebank.annotation import TEACHER_HEAD, TEACHER_UPOS, mark_synthetic, set_tree
from udgraft.treebank.labels import RELATION_ORDER, TAG_ORDER, find_non_ud_relations
from udgraft.treebank.sentence import BLANK, Row, Sentence
from udgraft.trees.decode import ArcCells, ArcScores, compute_head_probabilities, decode_batch

# The pseudo-count with which a word's valence is smoothed towards the corpus mean.
VALENCE_PRIOR = 2.0
# A teacher is overconfident in a new language, and more so with votes that share its errors.
# At these temperatures the mean confidence is close to LAS.
TEMPERATURE_WITHOUT_VOTES, TEMPERATURE_WITH_VOTES = 1.3, 2.0
MIN_NON_UD_RELATION_VOTE = 0.5


class EmModels(NamedTuple):
    """The models that EM fitted to a language's raw text."""

    bigram: BigramModel
    word_order: WordOrderModel | None = None


def generate_trees(
    sentences: Sequence[Sentence],
    teacher: Predictor,
    models: EmModels | None,
    recipe: Recipe,
    translations: Mapping[str, Sequence[StoredTranslation]] = {},
    language: str = "",
    custom_scorer: ArcScorer | None = None,
) -> list[Sentence]:
    """Write a synthetic tree into each of the `sentences` of `language`, and return them.

    `translations` is keyed by `sent_id`.
    """
    groups = [translations.get(sentence.get_comment("sent_id") or "", ()) for sentence in sentences]
    stored = [
        (s.forms, entry) for s, group in zip(sentences, groups, strict=True) for entry in group
    ]
    alignments = [entry.build_alignment(len(forms)) for forms, entry in stored]
    encoder, method = teacher.model.encoder, recipe.projection.encoder_aligner
    uses_encoder = bool(stored) and method != "none"
    with encoder.cache_layer_output(simalign.LAYER) if uses_encoder else nullcontext() as cache:
        results = [*teacher.parse_with_scores(sentences, language, in_place=True)]
        sources = (entry.build_sentence() for _, entry in stored)
        source_parser = teacher.without_morphology()
        source_results = [*source_parser.parse_with_scores(sources, language="", in_place=True)]
    if uses_encoder:
        pairs = [SentencePair(forms, entry.tokens) for forms, entry in stored]
        encoder_alignments = simalign.align_with_encoder(
            pairs, encoder, method, cache=cache, target_language=language
        )
        alignments = [*map(combine_alignments, zip(alignments, encoder_alignments, strict=True))]
    for result in results:
        comments = result.sentence.comments
        comments[:] = [line for line in comments if not line.startswith(LINK_COMMENT_PREFIX)]
    parsed = map(Translation.from_parse_result, source_results, alignments, strict=True)
    parsed_groups = [[next(parsed) for _ in group] for group in groups]
    is_constrained = recipe.model.ud_constraints
    return decode_trees(
        results,
        models,
        recipe.augment,
        teacher.decoder,
        parsed_groups,
        is_constrained,
        custom_scorer,
    )


def decode_trees(
    results: Sequence[ParseResult],
    models: EmModels | None,
    settings: AugmentSettings,
    decoder: Decoder,
    translations: Sequence[Sequence[Translation]] = (),
    is_constrained: bool = False,
    custom_scorer: ArcScorer | None = None,
) -> list[Sentence]:
    """Write the tree of `settings.method` into each result's sentence, and return the sentences.

    `translations` is empty, or has a group for each of the teacher's `results`. `is_constrained`
    applies UD's constraints to `graft`, if the teacher has UD's labels. The scores of
    `custom_scorer` are added to the method's.
    """
    if not results:
        return []
    groups, method = translations or [()] * len(results), settings.method
    labeller, words = results[0].labeller, [w for r in results for w in r.sentence.words]
    arcs = _sum_evidence(results, words, groups, models, settings)
    if custom_scorer:
        matrices = [custom_scorer(result.sentence) for result in results]
        arcs = arcs._replace(values=arcs.values + ArcScores.from_matrices(matrices).values)
    heads: NDArray[np.integer] = decode_batch(arcs, "eisner" if method == "unsup" else decoder)
    teacher_heads, teacher_tags = (
        np.concatenate([r.heads for r in results]),
        [w.upos for w in words],
    )

    relation_votes = np.zeros((len(words), len(RELATION_ORDER)), np.float32)
    tag_votes = np.zeros((len(words), len(TAG_ORDER)), np.float32)
    for span, group in zip(spans := arcs.spans, groups, strict=True):
        if group:
            relation_votes[span] = compute_relation_votes(group, heads[span], RELATION_ORDER)
            tag_votes[span] = compute_tag_votes(group)
    scores = score_relations(results, heads).add_biases(settings.projection_weight * relation_votes)
    tag_probabilities = np.concatenate([result.tag_probabilities for result in results])
    has_tags = tag_probabilities.any(1, keepdims=True)
    tag_biases = settings.projection_weight * tag_votes
    tag_scores = compute_logarithms(tag_probabilities + ~has_tags) + tag_biases

    is_constrained = is_constrained and method == "graft" and labeller.has_ud_labels
    if not (is_constrained and has_tags.any()):  # The constraints select among a teacher's tags.
        _retag_words(words, tag_scores, tag_biases.any(1))
    if is_constrained:
        heads, relations = labeller.apply_constraints(
            words, arcs, heads, scores, tag_scores, decoder
        )
    else:
        relations = labeller.select_labels(scores, heads)
        for result, span, group in zip(results, spans, groups, strict=True):
            if group or method == "unsup":
                _override_relations(relations, span, result, heads[span], group, method)

    temperatures = np.where([*map(bool, groups)], TEMPERATURE_WITH_VOTES, TEMPERATURE_WITHOUT_VOTES)
    lengths = np.diff(arcs.word_offsets)
    tempered = arcs._replace(values=arcs.values / np.repeat(temperatures, lengths * (1 + lengths)))
    confidences = (compute_head_probabilities(tempered, heads) * relations.probabilities).tolist()
    for result, span in zip(results, spans, strict=True):
        if result.label_filter:
            relations.labels[span] = result.label_filter.restrict_relations(relations.labels[span])
        set_tree(result.sentence, heads[span].tolist(), relations.labels[span])
        mark_synthetic(result.sentence, method, confidences[span])
    for word, head, tag in zip(words, teacher_heads.tolist(), teacher_tags, strict=True):
        if word.head != head:
            word.set_misc(TEACHER_HEAD, str(head))
        if word.upos != tag:  # The mark makes training treat the word's features as missing.
            word.set_misc(TEACHER_UPOS, tag)
    return [result.sentence for result in results]


def compute_attachment_scores(
    model: BigramModel, forms: Sequence[str], cells: ArcCells
) -> NDArray[np.float64]:
    """Return the log expected count of the dependent under the head, for each of `cells`.

    P(dependent | head, direction) alone favours words that are rarely heads, so it is multiplied
    by the head's valence: its mean number of dependents in that direction.
    """
    mean_valence = model.totals[FIRST_WORD:].sum(axis=0) / model.frequencies[FIRST_WORD:].sum()
    symbols = model.encode_forms(forms)
    dependent_counts = model.totals[symbols] + VALENCE_PRIOR * mean_valence  # (words, directions)
    valence = dependent_counts / (model.frequencies[symbols, None] + VALENCE_PRIOR)
    with np.errstate(divide="ignore"):
        log_valence = np.log(np.append(valence, [[1, 1]], axis=0))  # The last row is the root's.
    directions = np.where(cells.is_rightward, RIGHTWARD, LEFTWARD)
    return model.score_cells(symbols, cells) + log_valence.take(2 * cells.heads + directions)


def _sum_evidence(
    results: Sequence[ParseResult],
    words: Sequence[Row],
    groups: Sequence[Sequence[Translation]],
    models: EmModels | None,
    settings: AugmentSettings,
) -> ArcScores:
    """Return the weighted sum of the log-scores of all evidence terms for `results`."""
    teacher = ArcScores.from_matrices([result.arc_scores for result in results])
    arcs = teacher._replace(values=teacher.values.astype(np.float64))
    if models:
        bigram, forms, scores = models.bigram, [word.form for word in words], arcs.values
        cells = ArcCells.from_lengths([len(result.heads) for result in results])
        if settings.method == "unsup":
            return arcs._replace(values=bigram.score_cells(bigram.encode_forms(forms), cells))
        if settings.bigram_weight:
            scores += settings.bigram_weight * compute_attachment_scores(bigram, forms, cells)
        if models.word_order:
            tags = [word.upos for word in words]
            scores += settings.order_weight * models.word_order.score_cells(tags, cells)
    for matrix, group in compress(zip(arcs.split_matrices(), groups, strict=True), groups):
        matrix += settings.projection_weight * compute_arc_votes(group)
    return arcs


def _override_relations(
    relations: RelationPredictions,
    span: slice,
    result: ParseResult,
    heads: NDArray[np.integer],
    translations: Sequence[Translation],
    method: Method,
) -> None:
    """Replace those of a sentence's `relations` that the teacher's scores for `heads` do not set.

    With `unsup`, as published, a non-root word keeps the relation from the teacher's own tree.
    Votes bias only UD's relations, so others, such as SUD's, are taken by majority.
    """
    source_words = (word for source in translations for word in source.sentence.words)
    if non_ud := find_non_ud_relations(word.deprel for word in source_words):
        votes = compute_relation_votes(translations, heads, non_ud)
        override = RelationPredictions([non_ud[i] for i in votes.argmax(1)], votes.max(1))
        mask = override.probabilities > MIN_NON_UD_RELATION_VOTE
    elif method == "unsup":
        override, mask = result.relations, (result.heads != 0) & (heads != 0)
    else:
        return
    relations.labels[span] = np.where(mask, override.labels, relations.labels[span]).tolist()
    np.copyto(relations.probabilities[span], override.probabilities, where=mask)


def _retag_words(words: list[Row], scores: NDArray[np.float32], mask: NDArray[np.bool_]) -> None:
    """Give each word in `mask` the best tag in (words, TAG_ORDER) `scores`, without features."""
    for word, tag_id in compress(zip(words, scores.argmax(1).tolist(), strict=True), mask):
        if word.upos != TAG_ORDER[tag_id]:
            word.upos, word.feats = TAG_ORDER[tag_id], BLANK
