"""Slow reference implementations for testing the kernels."""

from functools import cache
from itertools import product

import numpy as np


@cache
def enumerate_trees(length, *, projective):
    """Return the heads (trees, n) of all single-root trees."""
    candidates = product(range(length + 1), repeat=length)
    trees = [heads for heads in candidates if heads.count(0) == 1 and _is_acyclic(heads)]
    return np.array([heads for heads in trees if not projective or is_projective(heads)])


def _is_acyclic(heads):
    ancestors = heads
    for _ in heads:
        ancestors = [word and heads[word - 1] for word in ancestors]
    return not any(ancestors)


def is_projective(heads):
    spans = [sorted(arc) for arc in enumerate(heads, 1)]
    return not any(a < c < b < d for a, b in spans for c, d in spans)


def score_trees(arcs, trees):
    return arcs[np.arange(len(arcs)), trees].sum(axis=1)


def enumerate_marginals(arcs):
    """Return marginals (n, n + 1) and the log-partition, by enumerating projective trees."""
    trees = enumerate_trees(len(arcs), projective=True)
    scores = score_trees(arcs, trees)
    log_partition = np.logaddexp.reduce(scores)
    marginals = np.zeros(arcs.shape)
    if log_partition > -np.inf:
        probabilities = np.exp(scores - log_partition)
        np.add.at(marginals, (np.arange(len(arcs)), trees), probabilities[:, None])
    return marginals, log_partition


def compute_reference_log_partition(arcs):
    """Return the log-partition by Eisner's inside pass. Tables are indexed [start, width]."""
    n = len(arcs)
    right, left, right_arc, left_arc = np.zeros((4, n, n))
    for width in range(1, n):
        i, k = np.arange(n - width)[:, None], np.arange(width)
        inner = _compute_log_sum(right[i, k] + left[i + k + 1, width - k - 1])
        right_arc[i, width] = inner + arcs[i + width, i + 1]
        left_arc[i, width] = inner + arcs[i, i + width + 1]
        right[i, width] = _compute_log_sum(right_arc[i, k + 1] + right[i + k + 1, width - k - 1])
        left[i, width] = _compute_log_sum(left[i, k] + left_arc[i + k, width - k])
    root = np.arange(n)
    return _compute_log_sum(arcs[:, 0] + left[0, root] + right[root, n - 1 - root]).item()


def _compute_log_sum(scores):
    return np.logaddexp.reduce(scores, axis=-1, keepdims=True)
