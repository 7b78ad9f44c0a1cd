"""Treebank translation: copying one source tree across a word matching (Alekseev et al. 2024)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from udgraft.projection.votes import Translation, compute_arc_votes
from udgraft.treebank.annotation import UNKNOWN_TAG, UNSPECIFIED_RELATION, mark_synthetic, set_tree
from udgraft.treebank.labels import UPOS_TAGS
from udgraft.treebank.sentence import BLANK, Sentence


def copy_tree(sentence: Sentence, translation: Translation, tags: Sequence[str]) -> Sentence:
    """Copy tag, features, relation and head to each matched word of `sentence`, and return it.

    `tags` are the predicted tags of `sentence`, or `_`. As published, a word attaches to the root
    if it or its head is unmatched.
    """
    sources = translation.sentence.words
    source_root = next(index for index, word in enumerate(sources) if word.head == 0)
    matches = match_words(translation.alignment > 0, tags, [w.upos for w in sources], source_root)
    target_ids = {match + 1: i for i, match in enumerate(matches.tolist(), 1) if match >= 0}
    root_id = target_ids[source_root + 1]
    target_ids[0] = 0

    heads, relations = [], []
    for word, tag, source_index in zip(sentence.words, tags, matches.tolist(), strict=True):
        if source_index < 0:
            heads.append(root_id)
            relations.append(UNSPECIFIED_RELATION)
        else:
            source = sources[source_index]
            heads.append(target_ids.get(source.head or 0, root_id))
            relations.append(UNSPECIFIED_RELATION if source.deprel == BLANK else source.deprel)
            tag, word.feats = source.upos, source.feats
        word.upos = tag if tag in UPOS_TAGS else UNKNOWN_TAG
    set_tree(sentence, heads, relations)
    votes = compute_arc_votes([translation])[np.arange(len(heads)), heads]
    mark_synthetic(sentence, "copy", votes * (matches >= 0))
    return sentence


def match_words(
    is_linked: NDArray[np.bool_], tags: Sequence[str], source_tags: Sequence[str], source_root: int
) -> NDArray[np.intp]:
    """Return each word's matched source index, or -1. `source_root` is always matched."""
    root = _choose_root(is_linked[:, source_root], tags, source_tags[source_root], source_root)
    edges = is_linked.copy()
    edges[root] = edges[:, source_root] = False
    same_tag_edges = edges & (np.array(tags)[:, None] == np.array(source_tags))
    edges = np.where(same_tag_edges.any(axis=0), same_tag_edges, edges)
    matches = maximum_bipartite_matching(csr_array(edges), perm_type="column")
    matches[root] = source_root
    return matches


def _choose_root(
    is_linked: NDArray[np.bool_], tags: Sequence[str], source_tag: str, source_root: int
) -> int:
    """Return the index of the nearest linked word, or else the last `source_tag`, VERB or NOUN."""
    if is_linked.any():
        return min(np.flatnonzero(is_linked).tolist(), key=lambda index: abs(index - source_root))
    last_indices = {tag: index for index, tag in enumerate(tags) if tag != BLANK}
    preferred_tags = (source_tag, "VERB", "NOUN")
    return next((last_indices[tag] for tag in preferred_tags if tag in last_indices), 0)
