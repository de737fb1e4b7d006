"""When open-loop requests are due."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np


def arrival_times(rate: float, cv: float, seed: Sequence[int]) -> Iterator[float]:
    """Endless seconds from the start, the first at 0.

    `cv` is the gaps' standard deviation over their mean: 0 is constant, 1 is Poisson, and any
    other value gives gamma gaps.
    """
    if cv == 0:
        yield from (index / rate for index in count())
    generator, now = np.random.default_rng(seed), 0.0
    while True:
        for gap in generator.gamma(1 / cv**2, cv**2 / rate, 512).tolist():
            yield now
            now += gap
