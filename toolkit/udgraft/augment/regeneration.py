"""New synthetic trees from a parser and a segmenter that were trained on corrections."""

from collections.abc import Sequence

import numpy as np

from udgraft.augment.methods import decode_trees
from udgraft.parser.predictor import Predictor
from udgraft.projection.votes import Translation
from udgraft.runs.recipe import AugmentSettings
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.corrections import copy_misc, match_words
from udgraft.treebank.review import add_checksum, remove_comments, remove_review_marks
from udgraft.treebank.sampling import remove_annotation
from udgraft.treebank.sentence import Sentence

METHOD = "refine"
# The number of corrected words at which the earlier trees have half of their weight.
HALF_WEIGHT_WORD_COUNT = 100


def regenerate_trees(
    originals: Sequence[Sentence],
    predictor: Predictor,
    pipeline: Pipeline,
    language: str,
    corrected_word_count: int,
) -> list[Sentence]:
    """Return a new tree for the text of each of the synthetic `originals`.

    An original votes like a translation, since it holds the evidence of EM and parallel text. Its
    weight falls with `corrected_word_count`, so a few corrections do not discard that evidence.
    """
    sentences = [_segment_sentence(original, pipeline) for original in originals]
    decay = HALF_WEIGHT_WORD_COUNT / (HALF_WEIGHT_WORD_COUNT + corrected_word_count)
    settings = AugmentSettings(projection_weight=decay * AugmentSettings().projection_weight)
    votes = [[_build_vote(*pair)] for pair in zip(sentences, originals, strict=True)]
    results = [*predictor.parse_with_scores(sentences, language)]
    is_constrained = predictor.model.settings.ud_constraints
    trees = decode_trees(results, None, settings, predictor.decoder, votes, is_constrained)
    for tree in trees:
        remove_comments(tree, ["synthetic"])
        tree.comments.append(f"# synthetic = {METHOD}")
    return [*map(add_checksum, trees)]


def _segment_sentence(original: Sentence, pipeline: Pipeline) -> Sentence:
    """Return the words that `pipeline` finds in `original`, with its comments and MISC."""
    original = remove_review_marks(original)
    text = original.get_comment("text")
    sentence = pipeline.tokenize_line(text) if text else remove_annotation(original)
    sentence.comments = original.comments
    copy_misc(original, sentence)
    return sentence


def _build_vote(sentence: Sentence, original: Sentence) -> Translation:
    alignment = np.zeros((len(sentence.words), len(original.words)), np.float32)
    for pair in match_words(sentence, original):
        alignment[pair] = 1
    return Translation.from_tree(original, alignment)
