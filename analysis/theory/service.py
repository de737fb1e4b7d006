"""Predict μ from a profile, by holding the simulated scheduler saturated."""

import numpy as np
from msgspec.structs import replace

from analysis.run.schema import Limit, Prediction
from analysis.theory import bounds, scheduler
from analysis.theory.admission import FULL
from analysis.theory.backlog import backlog_for, steady_start
from analysis.theory.demand import Demand
from analysis.theory.setup import Setup
from analysis.theory.simulation import Records, affordable, lay_out, step_times_s
from workloads.draws import draw, first_turns
from workloads.model import Mix

# Enough for the cache to turn over this many times, between these many requests.
_TURNOVERS, _FEWEST, _MOST = 48, 4096, 40_000
# The first part is left out, and the rate is read between two stretches at the ends of the rest.
_WARM_UP, _END = 0.15, 0.1
# What is left of chance in a simulation of that length.
_SAMPLING_ERROR = 0.004
# A larger fleet whose engines bear on each other is represented by this many of them.
TOGETHER = 16
_SEED = 2**32 + 1  # No user's, so that the requests of a measurement are never those simulated.


def predict_each_phase(
    demand: Demand, setup: Setup, among: int = 0, effort: float = 1.0
) -> list[Prediction]:
    workload = demand.traffic.workload
    mixes = [workload.estimate] if workload.estimate else workload.phases
    return [predict_mix(demand, mix, setup, among, effort) for mix in mixes]


def predict_mix(
    demand: Demand, mix: Mix, setup: Setup, among: int = 0, effort: float = 1.0
) -> Prediction:
    """For the set-up's engines, as part of a fleet of `among`. Less `effort` simulates less."""
    engines = setup.capacity.engines
    # Engines bear on each other only through what their caches hold.
    sample = setup.with_engines(min(among or engines, TOGETHER) if mix.reusable_tokens else 1)
    capacity = sample.capacity
    backlog, warm_up = backlog_for(mix, capacity), _WARM_UP
    if rows := demand.traffic.hashed_rows:
        # Every part of a trace counts, so little of it is left out.
        count = min(max(len(rows), _FEWEST), demand.most(capacity.block_size))
        requests, cohort, warm_up = demand.in_order(0, count, capacity.block_size), [], _WARM_UP / 3
    else:
        cohort = steady_start(mix, capacity, (_SEED, 1))
        wanted = effort * max(_TURNOVERS * max(len(cohort), backlog // 2), _FEWEST)
        count = affordable(min(round(wanted), _MOST), mix, capacity.block_size)
        draws = first_turns(draw(mix, (_SEED, 0), evenly=True), count + backlog)
        requests = lay_out([*cohort, *draws], capacity.block_size)
    backlog = min(backlog, len(requests.records) // 4)
    done = sample.serve(requests, backlog=max(backlog // capacity.engines, 1))
    # Only while there were new requests to send was every queue sure to be full.
    held = done.requests[len(cohort) :]
    held = np.sort(held[held["first_s"] <= done.last_begun_s], order="first_s")
    held = held[int(warm_up * len(held)) :]
    starts_s, end = held["first_s"], max(int(_END * len(held)), 1)
    mu = (len(held) - end) / (starts_s[-end:].mean() - starts_s[:end].mean())
    mu *= engines / capacity.engines
    steps = done.steps[done.steps["end_s"] <= starts_s[-1]]
    steps = steps[int(_WARM_UP * len(steps)) :]
    steps_s = step_times_s(setup.cost, steps)
    step_s, free_blocks = float(steps_s.mean()), float(np.average(steps["free"], weights=steps_s))
    trust, cached = setup.trust(steps), float(held["cached"].mean())
    wide = 1 + float(np.hypot(trust.error, _SAMPLING_ERROR / effort))
    return replace(
        bounds.predict(mix, setup.capacity, step_s, cached),
        mu_predicted=float(mu),
        mu_interval=(float(mu / wide), float(mu * wide)),
        limit=_limit(steps),
        preemptions_per_request=float(held["preemptions"].mean()),
        beyond=trust.beyond,
        running=float(np.average(steps["running"], weights=steps_s)),
        kv_usage=1 - free_blocks / ((capacity.kv_tokens or 0) // capacity.block_size),
    )


def _limit(steps: Records) -> Limit:
    counts = np.bincount(steps["stopped_by"], minlength=4)
    if counts[scheduler.NO_BUDGET] >= FULL * len(steps):
        return "token_budget"
    return "kv_cache" if counts[scheduler.NO_BLOCKS] > counts[scheduler.NO_SLOT] else "max_num_seqs"
