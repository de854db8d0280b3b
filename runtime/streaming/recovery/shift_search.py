"""Registration without a reference: a search for the shift that the model scores lowest."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ood_edge.runtime.arrays import FloatArray

_UNIT = 0.005  # of each side
_STEPS = 4, 2, 1  # in units
_MAX_MOVES_PER_STEP = 4
_MIN_IMPROVEMENT = 0.02


def search_shift(
    compute_cost: Callable[[FloatArray], float], size: tuple[int, int]
) -> FloatArray | None:
    """Minimize `compute_cost` over warps that shift an image of `size`, by pattern search.

    Returns:
        The best warp, or None if the first step lowers the cost in no direction.
    """

    def create_warp(offset: tuple[int, int]) -> FloatArray:
        return np.column_stack([np.eye(2), _UNIT * np.multiply(offset, size)])

    @cache
    def evaluate(offset: tuple[int, int]) -> float:
        return compute_cost(create_warp(offset))

    x = y = 0
    for step in _STEPS:
        for _ in range(_MAX_MOVES_PER_STEP):
            best = min((x - step, y), (x + step, y), (x, y - step), (x, y + step), key=evaluate)
            if evaluate(best) > (1 - _MIN_IMPROVEMENT) * evaluate((x, y)):
                break
            x, y = best
        if x == y == 0:
            return None
    return create_warp((x, y))
