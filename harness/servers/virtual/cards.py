"""How long a step of Llama-3-8B takes on each virtual card.

The A100 80 GB follows published operator timings (see docs/servers.md); the others scale it by
their data sheets. No prediction may import this module.
"""

import math
import os
from dataclasses import dataclass

from harness.servers.virtual import ENVIRONMENT_VARIABLE


@dataclass(frozen=True)
class Card:
    name: str
    memory_gib: int
    kv_tokens: int
    # vLLM's own defaults on this card.
    max_num_seqs: int
    token_budget: int
    # How much longer memory-bound and compute-bound work takes than on an A100 80 GB.
    memory_cost: float
    compute_cost: float

    def step_time_s(self, tokens: int, context_tokens: int, prefill_pairs: int) -> float:
        """`prefill_pairs` counts the (query, key) pairs of prompt tokens in the step."""
        # Reading the weights hides the arithmetic until a step holds about 140 tokens.
        dense = math.hypot(9.8e-3 * self.memory_cost, 68.6e-6 * self.compute_cost * tokens)
        head_and_sampling = 1e-3 * self.memory_cost
        reading_kv = 11e-3 / 131_072 * self.memory_cost * context_tokens
        prefill_attention = 2.9e-9 * self.compute_cost * prefill_pairs
        return dense + head_and_sampling + reading_kv + prefill_attention


CARDS = {
    card.name: card
    for card in (
        Card("a100-40gb", 40, 131_000, 256, 2048, 2039 / 1555, 1.0),
        Card("a100-80gb", 80, 470_000, 256, 2048, 1.0, 1.0),
        Card("h100-80gb", 80, 470_000, 1024, 8192, 2039 / 3350, 312 / 989),
    )
}


def chosen_card() -> tuple[Card, float]:
    """The card and the speed that this vLLM process was launched with."""
    name, speed = os.environ[ENVIRONMENT_VARIABLE].split(",")
    return CARDS[name], float(speed)
