"""The sizes of step after which its time may jump, and how `max_num_seqs` moves one of them."""

import math

import numpy as np
from msgspec.structs import replace

from analysis.run.profile import StepCost

# Matrix kernels work in tiles of 64 to 256 tokens. Past 1,024, one more tile is a small part.
_TILE_EDGES = (32, *range(64, 513, 64), 768, 1024)


def largest_graph(max_num_seqs: int) -> int:
    """The most tokens for which vLLM captures a CUDA graph by default. Larger steps run eagerly."""
    return min(2 * max_num_seqs, 512)


def jump_sizes(max_num_seqs: int) -> list[int]:
    return sorted({*_TILE_EDGES, largest_graph(max_num_seqs)})


def eager_cost_s(cost: StepCost, largest: int) -> float:
    """What running eagerly adds to a step, from a curve whose largest graph was `largest`.

    The curve jumps there by that and by a tile. Other edges of the same tiles show the tile alone,
    once the padding to the next graph is taken off. Shorter steps show it with less noise.
    """
    curve = dict(zip(cost.tokens, cost.seconds, strict=True))
    jumps_s = {n: curve[n + 1] - curve[n] for n in curve if n + 1 in curve}

    def padding_s(edge: float) -> float:
        """At the slope that the curve has after the jump."""
        padding = 0 if edge > largest else 8 if edge < 256 else 16
        end = min((n for n in curve if n > edge + 1), default=edge + 1)
        return padding * (curve[end] - curve[edge + 1]) / max(end - edge - padding, padding, 1)

    edges = [n for n in jumps_s if n != largest and n % math.gcd(largest, 256) == 0]
    tiles_s, weights = [jumps_s[n] - padding_s(n) for n in edges], [curve[n] ** -2 for n in edges]
    tile_s = max(float(np.average(tiles_s, weights=weights)), 0) if edges else 0
    return max(jumps_s.get(largest, 0) - tile_s, 0)


def with_graphs_up_to(cost: StepCost, largest: int, largest_timed: int) -> StepCost:
    """The cost on a server whose largest CUDA graph may differ from the timed server's."""
    if largest == largest_timed:
        return cost
    # The last stretch of the curve sets its slope beyond, so it must hold no jump.
    edge = largest if largest + 1 < cost.tokens[-1] else math.inf
    tokens = np.union1d(cost.tokens, [edge, edge + 1] if edge < math.inf else [])
    lost = (tokens > edge).astype(int) - (tokens > largest_timed)
    seconds = np.interp(tokens, cost.tokens, cost.seconds)
    seconds = np.maximum.accumulate(seconds + lost * eager_cost_s(cost, largest_timed))
    return replace(cost, tokens=tuple(tokens.tolist()), seconds=tuple(seconds.tolist()))
