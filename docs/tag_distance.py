"""An evidence source: how far, and on which side, each tag usually finds a head of another tag."""

from collections import Counter

import numpy as np


def get_arc_type(dependent, head):
    if head is None:
        return dependent.upos, "ROOT", 0
    return dependent.upos, head.upos, max(-3, min(3, int(head.id) - int(dependent.id)))


class TagDistance:
    def __init__(self, sentences, language, smoothing=0.5):
        self.arcs, self.candidates, self.smoothing = Counter(), Counter(), smoothing
        for sentence in sentences:
            heads = [None, *sentence]
            for word in sentence:
                self.arcs[get_arc_type(word, heads[word.head])] += 1
                self.candidates.update(get_arc_type(word, head) for head in heads)

    def score_arcs(self, sentence):
        """Return the log of the fraction of such word pairs that the teacher joined by an arc."""
        heads = [None, *sentence]
        types = [[get_arc_type(word, head) for head in heads] for word in sentence]
        arcs = np.array([[self.arcs[each] for each in row] for row in types])
        candidates = np.array([[self.candidates[each] for each in row] for row in types])
        return np.log((arcs + self.smoothing) / (candidates + 2 * self.smoothing))
