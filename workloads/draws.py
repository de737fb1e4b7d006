"""Turn a mix into the (prompt, output) lengths of requests. The seed fixes them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from workloads.lengths import Floats, Ints
from workloads.model import Mix

Pair = tuple[int, int]
_BLOCK = 512


def draw(mix: Mix, seed: Sequence[int], *, evenly: bool = False) -> Iterator[Pair]:
    """Endless lengths. `evenly` takes Sobol points, so that any stretch is typical of the mix.

    That suits a measurement of capacity. It flatters queues, so latency needs independent draws.
    """
    sobol, generator = _sobol(3, seed) if evenly else None, np.random.default_rng(seed)
    while True:
        points = sobol() if sobol else generator.random((_BLOCK, 3))
        prompts, outputs = _lengths(mix, points, size_biased=False)
        yield from zip(prompts.tolist(), outputs.tolist(), strict=True)


def draw_phases(phases: Sequence[Mix], count: int, seed: Sequence[int]) -> Iterator[Pair]:
    """Each phase's share of `count` requests in turn; the last phase goes on for ever."""
    for index, phase in enumerate(phases):
        last = index == len(phases) - 1
        yield from islice(draw(phase, [*seed, index]), None if last else round(count * phase.share))


def steady_cohort(mix: Mix, count: int, seed: Sequence[int]) -> list[Pair]:
    """Requests as a long-running server would hold them: part-way through, oldest first.

    The tokens that each has "already generated" are moved from its output to its prompt.
    """
    if not count:
        return []
    block = _sobol(4, seed)
    points = np.concatenate([block() for _ in range(-(-count // _BLOCK))])[:count]
    prompts, outputs = _lengths(mix, points[:, 1:], size_biased=True)
    ages = (points[:, 0] * outputs).astype(np.int64)
    return [(int(prompts[i] + ages[i]), int(outputs[i] - ages[i])) for i in np.argsort(-ages)]


def _sobol(dimensions: int, seed: Sequence[int]) -> Callable[[], Floats]:
    from scipy.stats.qmc import Sobol

    return partial(Sobol(dimensions, rng=np.random.default_rng(seed)).random, _BLOCK)


def _lengths(mix: Mix, points: Floats, *, size_biased: bool) -> tuple[Ints, Ints]:
    """Map points of the unit cube (output, prompt, class) to lengths."""
    weights = np.cumsum(
        [each.weight * (each.outputs.moment(1) if size_biased else 1) for each in mix.classes]
    )
    chosen = np.searchsorted(weights / weights[-1], points[:, 2], side="right")
    prompts, outputs = np.zeros((2, len(points)), dtype=np.int64)
    for index, each in enumerate(mix.classes):
        rows = chosen == index
        lengths = each.outputs.size_biased() if size_biased else each.outputs
        outputs[rows] = lengths.quantile(points[rows, 0])
        prompts[rows] = each.prompts.quantile(points[rows, 1])
    return prompts, outputs
