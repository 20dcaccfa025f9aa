"""v2.5's order of the sources in a blend, exactly, without a Python loop over the samples.

The rule: entry i goes to the source with the largest `weight * max(i, 1) - count`, in float64,
where `count` is how many entries that source has had; on a tie, to the first.

Each choice depends on all earlier ones, but only through the counts, and the rule soon forgets an
error in those: a source that is one ahead is passed over until it is not. So the blend is cut into
lanes that NumPy advances side by side, each from a guess of its counts. A lane that did not begin
with the counts on which the lane before it ended is run again. The first lane begins at zero, so
once all lanes join up, every choice is the rule's own. Guesses affect only the time taken.
"""

import math

import numpy as np

_COUNTS_AT_A_TIME = 32_768  # lanes times sources; two such arrays stay in the processor's cache
_RUN_UP = 1 / 8  # of a lane: the distance over which a guess settles before the lane begins


def blend_order(weights: np.ndarray, size: int) -> np.ndarray:
    """[size]: the source of each entry. `weights` are float64 and add up to 1."""
    lanes = max(min(_COUNTS_AT_A_TIME // len(weights), math.isqrt(size)), 1)
    length = -(-size // lanes) | 1  # odd, or the lanes' writes would compete for one cache set
    origins = np.arange(lanes, dtype=np.float64) * length
    order = np.empty((lanes, length), np.min_scalar_type(len(weights) - 1))

    first_counts = np.zeros((lanes, len(weights)))
    run_up = int(length * _RUN_UP)
    early = origins[1:] - run_up
    _, first_counts[1:] = _advance(weights, early, _nearest_counts(weights, early), run_up)

    last_counts = np.empty_like(first_counts)
    stale = np.arange(lanes)
    while len(stale):
        order[stale], last_counts[stale] = _advance(
            weights, origins[stale], first_counts[stale], length
        )
        improved = _improve_guesses(weights, first_counts, last_counts)
        stale = np.flatnonzero((improved != first_counts).any(axis=1))
        first_counts = improved
    return order.reshape(-1)[:size]


def _advance(
    weights: np.ndarray, origins: np.ndarray, counts: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Apply the rule from each entry of `origins` on: the choices, and the counts after them."""
    lanes, sources = counts.shape
    choices = np.empty((lanes, steps), np.min_scalar_type(sources - 1))
    counts = counts.copy()
    flat_counts, row_starts = counts.reshape(-1), np.arange(lanes) * sources
    shortfall = np.empty_like(counts)
    for step in range(steps):
        entries = origins + step if step else np.maximum(origins, 1)
        np.multiply(entries[:, None], weights, out=shortfall)
        shortfall -= counts
        choices[:, step] = chosen = shortfall.argmax(axis=1)
        flat_counts[row_starts + chosen] += 1
    return choices, counts


def _nearest_counts(weights: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """[lanes, sources]: whole numbers near `weights * entries` that add up to `entries`."""
    ideal = entries[:, None] * weights
    counts = np.floor(ideal)
    place_by_remainder = np.argsort(counts - ideal, axis=1, kind="stable").argsort(axis=1)
    return counts + (place_by_remainder < (entries - counts.sum(axis=1))[:, None])


def _improve_guesses(
    weights: np.ndarray, first_counts: np.ndarray, last_counts: np.ndarray
) -> np.ndarray:
    """Begin each lane where the one before it ended. The first lane to change becomes exact."""
    improved = np.concatenate([first_counts[:1], last_counts[:-1]])
    exact = (improved != first_counts).any(axis=1).argmax()
    # A very light source can be guessed short in hundreds of lanes on end, and they would learn
    # of it one in each round. Counts never fall, so tell them all now, at the heaviest's expense.
    missing = np.maximum(improved[exact] - improved[exact:], 0)
    improved[exact:] += missing
    improved[exact:, weights.argmax()] -= missing.sum(axis=1)
    return improved
