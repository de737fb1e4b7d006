"""What is simulated: engines of one profile, with their limits, behind a router."""

from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np

from analysis.run.profile import Profile, StepCost
from analysis.run.schema import Capacity, Router, Server
from analysis.theory.backlog import ASSUMED_MAX_NUM_SEQS
from analysis.theory.graphs import eager_cost_s, largest_graph, with_graphs_up_to
from analysis.theory.scheduler import NO_BLOCKS
from analysis.theory.simulation import (
    Records,
    Requests,
    Routing,
    Simulated,
    simulate,
    step_times_s,
)
from workloads.lengths import Floats

# A step is beyond a profile if it holds this much more than any that was timed.
_MARGIN = 1.25
# That is worth saying if such steps take this share of the time.
_NOTICEABLE = 0.05
# How far off the part of a step's time that is extrapolated may be.
_EXTRAPOLATION_ERROR = 0.15
# Running eagerly is timed at one size of step only, so its cost is doubted by itself, or by this.
_EAGER_ERROR_S = 1.5e-3
# Taking in requests and decoding their text need the rest.
_BUSY_FRONT_END = 0.5
_SMALL_BUDGET = 512
_UNITS = {
    "tokens": "tokens",
    "sequences": "requests",
    "context": "tokens of context",
    "pairs": "pairs of prefill attention",
}


@dataclass(frozen=True)
class Trust:
    """How far the time of some simulated steps can be trusted."""

    error: float
    beyond: tuple[str, ...] = ()


@dataclass(frozen=True)
class Setup:
    profile: Profile
    capacity: Capacity
    routing: Routing = "round-robin"
    # How far off the cache's size may be, as a share, if it was estimated.
    kv_error: float = 0.0

    @cached_property
    def cost(self) -> StepCost:
        """The profile's, with the CUDA graphs that these engines capture."""
        return with_graphs_up_to(self.profile.cost, *self._largest_graphs)

    @property
    def _largest_graphs(self) -> tuple[int, int]:
        """Here, and where the profile was timed. Zeros if either is not known."""
        profile = self.profile
        here, timed = self.capacity.max_num_seqs, profile.server.capacity.max_num_seqs
        if not (here and timed and profile.covered) or profile.profile_version == 1:
            return 0, 0
        return largest_graph(here), largest_graph(timed)

    def with_engines(self, engines: int) -> "Setup":
        return replace(self, capacity=msgspec.structs.replace(self.capacity, engines=engines))

    def slowed(self, factor: float) -> "Setup":
        slower = self.profile.cost.scaled(factor)
        return replace(self, profile=msgspec.structs.replace(self.profile, cost=slower))

    def serve(self, requests: Requests, due_s: Floats | None = None, backlog: int = 0) -> Simulated:
        capacity = msgspec.structs.replace(
            self.capacity,
            max_num_seqs=self.capacity.max_num_seqs or ASSUMED_MAX_NUM_SEQS,
            token_budget=self.capacity.token_budget or self.capacity.kv_tokens,
        )
        return simulate(requests, capacity, self.cost, due_s, backlog=backlog, routing=self.routing)

    def trust(self, steps: Records) -> Trust:
        profile = self.profile
        if not profile.covered or not len(steps):
            full = float(np.mean(steps["stopped_by"] == NO_BLOCKS)) if len(steps) else 0.0
            return Trust(float(np.hypot(profile.error, full * self.kv_error)))
        seconds, within, beyond = step_times_s(self.cost, steps), steps.copy(), []
        for name, unit in _UNITS.items():
            most = getattr(profile.covered, name)
            within[name] = np.minimum(steps[name], most)
            share = seconds[steps[name] > _MARGIN * most].sum() / seconds.sum()
            if share > _NOTICEABLE:
                beyond.append(
                    f"{share:.0%} of the time goes on steps with up to {steps[name].max():,.0f} "
                    f"{unit}, and the profile covers {most:,.0f}."
                )
        within["decodes"] = np.minimum(steps["decodes"], within["sequences"])
        within["decode_context"] = np.minimum(steps["decode_context"], within["context"])
        if not self.capacity.max_num_seqs and steps["running"].max() > profile.covered.sequences:
            beyond.append(
                f"Up to {steps['running'].max():,} requests run at once, and the server's own "
                "ceiling is not known. Give it with --max-num-seqs."
            )
        if not self.capacity.token_budget and steps["tokens"].max() > _SMALL_BUDGET:
            beyond.append(
                "The token budget is not known, so each prompt is taken to be computed whole. "
                "Give it with --max-num-batched-tokens."
            )
        # Each engine is taken to have an API server, as it does by default.
        streaming = profile.front_end.per_stream_s * steps["sequences"].sum() / seconds.sum()
        if streaming > _BUSY_FRONT_END:
            beyond.append(
                f"Passing on the tokens would take {streaming:.0%} of an API server's time, so it "
                "may fall behind the engine. Try VLLM_USE_RUST_FRONTEND=1 or --api-server-count."
            )
        guessed = abs(1 - step_times_s(self.cost, within).sum() / seconds.sum())
        regraphed = self._graphs_doubt_s(steps) / seconds.sum()
        if regraphed > _NOTICEABLE:
            beyond.append(
                "vLLM captures CUDA graphs for steps of up to twice max_num_seqs, so many of these "
                "steps may run otherwise than they were timed. Calibrate with this max_num_seqs."
            )
        error = profile.error + _EXTRAPOLATION_ERROR * guessed + regraphed
        return Trust(float(error), tuple(beyond))

    def _graphs_doubt_s(self, steps: Records) -> float:
        """For steps that have a CUDA graph here and had none when timed, or the other way round."""
        here, timed = self._largest_graphs
        changed = np.sum((steps["tokens"] > here) != (steps["tokens"] > timed))
        return float(changed * max(eager_cost_s(self.profile.cost, timed), _EAGER_ERROR_S))


def routing_of(server: Server, router: Router) -> Routing:
    """One server balances its own engines; between several, kvgauge chooses."""
    return router if server.more_urls else "vllm"
