"""Fused attention with an online softmax: the scores never leave the cache."""

import math

import numpy as np

import tilemma as tm

QUERIES, KEYS = 256, 128


@tm.kernel
def attention_kernel(q, k, v, out, scoring, mixing):
    queries, keys, width = scoring.shape
    padded_width = mixing.shape[1]
    for head, i in tm.parallel(q.shape[0], tm.ceil_div(q.shape[1], queries)):
        query = tm.local_tile(q[head], (queries, width), (i, 0)) * (1 / math.sqrt(width))
        largest = tm.full((queries, 1), -math.inf, np.float32)
        weight = tm.zeros((queries, 1), np.float32)
        mixed = tm.make_accumulator(mixing)
        for j in range(tm.ceil_div(k.shape[1], keys)):
            key = tm.local_tile(k[head], (keys, width), (j, 0))
            scores = tm.make_accumulator(scoring)
            tm.mma(scoring, scores, query, key.T, scores)
            if key.valid[0] < keys:
                scores = tm.where(tm.arange(keys) < key.valid[0], scores, -math.inf)
            new_largest = tm.maximum(largest, scores.max(axis=1))
            decay = tm.exp(largest - new_largest)  # brings what was summed so far to the new scale
            largest = new_largest
            scores = tm.exp(scores - largest)
            weight = weight * decay + scores.sum(axis=1)
            mixed *= decay
            tm.mma(mixing, mixed, scores, tm.local_tile(v[head], (keys, padded_width), (j, 0)), mixed)
        tm.local_tile(out[head], (queries, padded_width), (i, 0))[...] = mixed / weight


def attention(q, k, v):
    """softmax(q·kᵀ / √width)·v, for float32 arrays of (heads, length, width)."""
    atom = tm.best_atom(np.float32, np.float32)
    m, n, _ = atom.shape
    scoring = tm.make_tiled_mma(atom, (tm.ceil_div(QUERIES, m), tm.ceil_div(KEYS, n), q.shape[2]))
    mixing = tm.make_tiled_mma(atom, (tm.ceil_div(QUERIES, m), tm.ceil_div(v.shape[2], n), scoring.shape[1]))
    out = np.empty((*q.shape[:2], v.shape[2]), np.float32)
    attention_kernel(q, k, v, out, scoring, mixing)
    return out


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 300, 64), np.float32)
    weights = np.exp(q @ k.mT / 8)
    print("largest error:", np.abs(attention(q, k, v) - weights / weights.sum(-1, keepdims=True) @ v).max())
