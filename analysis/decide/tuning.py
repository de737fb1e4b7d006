"""Search vLLM's settings in the simulator for the highest rate within the SLOs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from analysis.decide.sizing import MOST_LOAD, Sizer, last_that_meets
from analysis.decide.slo import Slo, figures_s, strain
from analysis.run.schema import Capacity, Pools
from analysis.theory.backlog import ASSUMED_MAX_NUM_SEQS, decoding_on_one
from analysis.theory.demand import Demand
from analysis.theory.setup import Setup
from workloads.draws import draw
from workloads.model import Listed, Mix, Workload
from workloads.traffic import Traffic

FLAGS = {
    "max_num_seqs": "--max-num-seqs",
    "token_budget": "--max-num-batched-tokens",
    "block_size": "--block-size",
    "watermark": "--watermark",
}
# A change must gain this much, as a ratio, to be worth making.
WORTH = 1.015
_ROUGH, _PASSES, _FINALISTS = 0.4, 3, 6
# Of the requests that fill the cache. With first come, first served, a cap on admission is this.
_CAPS = 0.6, 0.75, 0.85, 0.92, 1.0
_BUDGETS = 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192, 16_384
_POOL_SAMPLE, _SEED = 4096, 2**32 + 3


@dataclass(frozen=True)
class Tuning:
    max_num_seqs: int
    token_budget: int
    block_size: int
    watermark: float
    prefix_caching: bool
    pools: Pools | None = None

    @classmethod
    def of(cls, capacity: Capacity) -> "Tuning":
        budget = capacity.token_budget or capacity.kv_tokens or 0
        slots = capacity.max_num_seqs or min(ASSUMED_MAX_NUM_SEQS, budget)
        return cls(slots, budget, capacity.block_size, capacity.watermark, capacity.prefix_caching)

    def changes(self, base: "Tuning") -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value != getattr(base, name)}

    def flags(self, base: "Tuning") -> list[str]:
        changes = self.changes(base)
        words = [
            word
            for name, flag in FLAGS.items()
            if name in changes
            for word in (flag, str(changes[name]))
        ]
        caching = f"--{'no-' * (not self.prefix_caching)}enable-prefix-caching"
        return words + [caching] * ("prefix_caching" in changes)

    def applied(self, setup: Setup) -> Setup:
        limits = {name: value for name, value in vars(self).items() if name != "pools"}
        return replace(setup, capacity=msgspec.structs.replace(setup.capacity, **limits))


@dataclass(frozen=True)
class Pool:
    sizer: Sizer
    engines: int
    # Of the requests.
    share: float


@dataclass(frozen=True)
class Simulated:
    """One tuning: a pool of all the engines, or one for short prompts and one for long."""

    tuning: Tuning
    pools: Sequence[Pool]
    slos: Sequence[Slo]

    @property
    def mu(self) -> float:
        return min(each.engines * each.sizer.sustained / each.share for each in self.pools)

    def figures_s(self, rate: float) -> tuple[float, ...]:
        parts = [each.sizer.times(each.engines, rate * each.share).by_metric for each in self.pools]

        def together(metric: str) -> np.ndarray:
            count = min(
                len(part[metric]) / each.share for part, each in zip(parts, self.pools, strict=True)
            )
            pairs = zip(parts, self.pools, strict=True)
            return np.concatenate(
                [part[metric][: round(count * each.share)] for part, each in pairs]
            )

        return figures_s(self.slos, {slo.metric: together(slo.metric) for slo in self.slos})

    @cached_property
    def rate(self) -> float:
        """The highest within the SLOs; 0 if there is none."""
        top = MOST_LOAD * self.mu
        return (
            last_that_meets(
                lambda rate: strain(self.slos, self.figures_s(rate)) <= 1, top / 50, top
            )
            or 0.0
        )

    @property
    def beyond(self) -> tuple[str, ...]:
        return tuple(text for each in self.pools for text in each.sizer.prediction.beyond)


@dataclass(frozen=True)
class Tuner:
    demand: Demand
    setup: Setup
    slos: Sequence[Slo]
    # Whether the engines are replicas that a gateway could divide.
    routed: bool
    _tried: dict[tuple[Tuning, float], Simulated] = field(default_factory=dict)

    @cached_property
    def base(self) -> Tuning:
        return Tuning.of(self.setup.capacity)

    @property
    def tried(self) -> int:
        return len({tuning for tuning, _ in self._tried})

    def simulated(self, tuning: Tuning, effort: float = 1.0) -> Simulated:
        if (key := (tuning, effort)) not in self._tried:
            setup, engines = tuning.applied(self.setup), self.setup.capacity.engines
            parts = self._divided(tuning.pools) if tuning.pools else [(self.demand, engines, 1.0)]
            pools = [
                Pool(Sizer(demand, setup, self.slos, among=count, effort=effort), count, share)
                for demand, count, share in parts
            ]
            self._tried[key] = Simulated(tuning, pools, self.slos)
        return self._tried[key]

    def finalists(self) -> list[Simulated]:
        """Those that beat the present settings, the best first."""
        best = self.base
        for _ in range(_PASSES):
            before = best
            for moves in self._moves():
                rivals = (replace(best, **changes) for changes in moves(best))
                # vLLM refuses more slots than tokens.
                rivals = (
                    replace(t, max_num_seqs=min(t.max_num_seqs, t.token_budget)) for t in rivals
                )
                best = max(
                    [best, *filter(self._allowed, rivals)], key=lambda t: self._merit(t, _ROUGH)
                )
            if best == before:
                break
        rough = sorted(
            {tuning for tuning, _ in self._tried}, key=lambda t: (-self._merit(t, _ROUGH), str(t))
        )
        ranked = sorted(rough[:_FINALISTS], key=lambda tuning: -self._merit(tuning, 1.0))
        kept = [self.base]
        for tuning in sorted(ranked, key=lambda each: len(each.changes(self.base))):
            changes = tuning.changes(self.base).items()
            simpler = (each for each in kept if each.changes(self.base).items() <= changes)
            if all(self.simulated(tuning).rate > 1.005 * self.simulated(t).rate for t in simpler):
                kept.append(tuning)
        floor = self.simulated(self.base).rate
        return [self.simulated(t) for t in ranked if t in kept[1:] and self._merit(t, 1.0) > floor]

    def _merit(self, tuning: Tuning, effort: float) -> float:
        return float(self.simulated(tuning, effort).rate / WORTH ** len(tuning.changes(self.base)))

    def _allowed(self, tuning: Tuning) -> bool:
        """The longest request must still fit."""
        usable = (self.setup.capacity.kv_tokens or 0) // tuning.block_size * tuning.block_size
        return self.demand.traffic.workload.longest <= usable

    def _moves(self) -> Iterator[Callable[[Tuning], list[dict[str, Any]]]]:
        """Each setting alone, and then two that trade against each other.

        Fewer slots leave room in a step for a larger budget, though neither change gains alone.
        """
        axes = dict(self._axes())

        def alone(name: str, _: Tuning) -> list[dict[str, Any]]:
            return [{name: value} for value in axes[name]]

        def together(best: Tuning) -> list[dict[str, Any]]:
            larger = [budget for budget in _BUDGETS if budget > best.token_budget][:1]
            fewer = [slots for slots in axes["max_num_seqs"] if slots < best.max_num_seqs]
            return [{"token_budget": b, "max_num_seqs": s} for b in larger for s in fewer]

        yield from (partial(alone, name) for name in axes)
        yield together

    def _axes(self) -> Iterator[tuple[str, Sequence[Any]]]:
        unlimited = msgspec.structs.replace(self.setup.capacity, max_num_seqs=None)
        fill = decoding_on_one(self.demand.traffic.workload.blended(), unlimited)
        caps = {max(round(share * fill), 1) for share in _CAPS}
        yield "token_budget", _BUDGETS
        yield "max_num_seqs", sorted(caps | {1 << power for power in range(3, 11)})
        yield "watermark", [0.0, 0.01, 0.02, 0.05, 0.1]
        yield "block_size", [16, 32, 64, 128]
        yield "prefix_caching", [True, False]
        yield "pools", [None, *self._poolings()]

    @cached_property
    def _sample(self) -> np.ndarray:
        draws = islice(
            draw(self.demand.traffic.workload.blended(), (_SEED,), evenly=True), _POOL_SAMPLE
        )
        return np.array([(each.prompt, each.output) for each in draws])

    def _poolings(self) -> Iterator[Pools]:
        """Dividing traffic that shares prefixes, or has its own times, is not simulated."""
        engines, prompts = self.setup.capacity.engines, self._sample[:, 0]
        if not self.routed or self.demand.shares_prefixes or self.demand.own_rate:
            return
        tokens = self._sample.sum(axis=1)
        lengths = np.unique(prompts)
        widest = int(np.argmax(np.diff(np.log(lengths), append=np.log(lengths[-1]))))
        edges = np.percentile(prompts, [50, 80, 90, 95], method="lower").tolist()
        edges.append(int(np.sqrt(lengths[widest : widest + 2].prod())))  # In the widest gap.
        for upto in sorted(set(edges)):
            if upto < prompts.max():
                fair = engines * tokens[prompts <= upto].sum() / tokens.sum()
                for short in sorted(
                    {min(max(int(fair) + more, 1), engines - 1) for more in (0, 1)}
                ):
                    yield Pools(short, upto)

    def _divided(self, pools: Pools) -> list[tuple[Demand, int, float]]:
        def pool(chosen: np.ndarray, engines: int) -> tuple[Demand, int, float]:
            rows = Listed(*map(tuple, self._sample[chosen].T.tolist()))  # type: ignore[arg-type]
            traffic = Traffic(Workload("pool", (Mix((rows,)),)))
            return Demand(traffic, self.demand.arrival_cv), engines, float(chosen.mean())

        short = self._sample[:, 0] <= pools.upto
        return [pool(short, pools.short), pool(~short, self.setup.capacity.engines - pools.short)]
