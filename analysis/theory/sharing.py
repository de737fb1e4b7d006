"""What a prefix cache saves: blocks that are held once, and tokens that are not computed."""

import math
from dataclasses import dataclass

import numpy as np

from analysis.run.schema import Capacity
from workloads.model import Mix, RequestClass, reusable_tokens


@dataclass(frozen=True)
class Sharing:
    mix: Mix
    # How many requests run at once, and the share of reusable tokens that the cache supplies.
    running: float = 0.0
    hit_share: float = 0.0

    def _running(self, each: RequestClass) -> int:
        share = each.weight * each.moment(0, 1) / self.mix.moment(output=1)
        return max(1, round(self.running * share))

    def held_by_others(self, each: RequestClass) -> float:
        """The mean tokens of a running request that an earlier one is already charged for."""
        return float(each.in_common(np.arange(self._running(each), dtype=float)).mean())

    @property
    def mean_held(self) -> float:
        """The tokens that a decoding request adds to the cache, on average."""
        shared = self.mix.expect(lambda each: self.held_by_others(each) * each.moment(0, 1))
        return max((self.mix.context_tokens - shared) / self.mix.moment(output=1), 1)

    def own_prompt(self, power: int) -> float:
        """A moment of the part of a waiting prompt that needs free blocks."""

        def moment(each: RequestClass) -> float:
            held = each.in_common(np.array(self._running(each) - 1.0))
            return each.prompts.expect(lambda s: (s - held).clip(1) ** power)

        return self.mix.expect(moment)

    def cached(self, each: RequestClass) -> float:
        return self.hit_share * reusable_tokens(each)

    def prompt_shares(self) -> tuple[float, float]:
        """The shares of a prompt that need blocks of their own, and that are computed."""
        mix, prompt = self.mix, self.mix.moment(prompt=1)
        return 1 - mix.expect(self.held_by_others) / prompt, 1 - mix.expect(self.cached) / prompt


def sharing(mix: Mix, capacity: Capacity, cached_tokens: float | None = None) -> Sharing:
    """`cached_tokens` is a prompt's mean cache hit, if one has been measured.

    Otherwise a prefix is taken to last until a cacheful of other tokens has passed, and a
    conversation's history until its next turn.
    """
    if not (capacity.prefix_caching and (reusable := mix.reusable_tokens)):
        return Sharing(mix)
    output, kv_tokens = mix.moment(output=1), capacity.kv_tokens or math.inf
    most = capacity.max_num_seqs or 1 << 16
    found = Sharing(mix)
    for _ in range(20):  # The more requests fit, the more they share, and so the more fit.
        found = Sharing(mix, min(kv_tokens / found.mean_held, most))
    if cached_tokens is None:
        remembered = kv_tokens / (mix.moment(prompt=1) + output - reusable)
        cached_tokens = mix.expect(
            lambda each: float(each.in_common(np.array(remembered * each.weight))) + each.history
        )
    return Sharing(mix, found.running, min(cached_tokens / reusable, 1.0))
