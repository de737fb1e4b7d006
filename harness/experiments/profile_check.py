"""Check a fitted profile on short mixed loads that played no part in the fit."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import count
from time import monotonic
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from analysis.run.profile import Check, Step
from analysis.theory.setup import Setup
from analysis.theory.simulation import as_records, lay_out, step_times_s
from analysis.theory.waiting import client_times
from harness.experiments.rig import Rig
from harness.experiments.timing_rounds import most_streams
from harness.load.probes import Probe
from workloads.draws import Draw

# Each load sends for so many steps, within these seconds. Its longest answer is a sixth of that.
_SENDING_STEPS, _SENDING_S = 40, (2.7, 8.0)
# No gap is sought beyond this factor either way.
_FURTHEST = 4.0


class _Load(NamedTuple):
    name: str
    longest_prompt: int
    most_running: int


_LOADS = _Load("chat", 400, 48), _Load("documents", 4000, 4)


def checking_s(step_s: float) -> float:
    """About how long a check takes, if a step of one token takes this long."""
    return len(_LOADS) * 1.6 * _sending_s(step_s)


def _sending_s(step_s: float) -> float:
    return float(np.clip(_SENDING_STEPS * step_s, *_SENDING_S))


async def check_profile(rig: Rig, setup: Setup, slots: int) -> list[Check]:
    """A slow server gets shorter and fewer requests."""
    chance, limits = random.Random(len(rig.timings)), rig.limits
    sizes = [Step.decoding([1]), Step.decoding([]).with_chunk(0, min(512, limits.token_budget))]
    step_s, chunk_s = step_times_s(setup.cost, as_records(sizes)).tolist()
    token_s, sending_s, checks = chunk_s / sizes[1].tokens, _sending_s(step_s), []
    for load in _LOADS:
        answer = min(max(round(sending_s / 6 / step_s), 6), 60, limits.longest // 3)
        prompt = min(load.longest_prompt, round(sending_s / 6 / token_s), limits.longest - answer)
        prompt = max(min(prompt, limits.kv_tokens // 3), limits.shortest)
        affordable = min(
            0.8 * limits.kv_tokens / (prompt + answer + limits.block_size),
            0.5 * sending_s / (prompt * token_s),
        )
        running = max(min(load.most_running, slots, most_streams(step_s), int(affordable)), 1)
        prompts = range(max(prompt // 5, limits.shortest), prompt + 1)
        answers = range(answer // 3 + 1, answer + 1)
        draws = (Draw(chance.choice(prompts), chance.choice(answers)) for _ in count())
        async with rig.round():
            sent = await _serve(rig, draws, running, monotonic() + sending_s)
            seconds = max(probe.latest_s for _, probe in sent) - sent[0][1].sent_s
            checks.append(Check(load.name, len(sent), seconds, _gap(setup, sent, running)))
    return checks


def widened(error: float, checks: Sequence[Check]) -> float:
    """Another load may be somewhat further off than the worst of these."""
    worst = max((abs(check.gap) for check in checks), default=0.0)
    return min(math.hypot(error, 1.3 * worst), 0.99)


async def _serve(
    rig: Rig, draws: Iterator[Draw], running: int, until_s: float
) -> list[tuple[Draw, Probe]]:
    """Keep so many requests streaming, and then let them finish."""
    sent: list[tuple[Draw, Probe]] = []
    unanswered: list[Probe] = []

    def fewer_than(most: int) -> bool:
        unanswered[:] = [probe for probe in unanswered if probe.error or not probe.ended]
        return len(unanswered) < most

    while monotonic() < until_s:
        unanswered.append(await rig.prober.send(draw := next(draws)))
        sent.append((draw, unanswered[-1]))
        await rig.prober.until(lambda: fewer_than(running))
    await rig.prober.until(lambda: fewer_than(1))
    return sent


def _gap(setup: Setup, sent: Sequence[tuple[Draw, Probe]], running: int) -> float:
    """How much slower the profile must be for a simulation to take as long over these requests.

    Each is timed from its first token, since its wait before that turns on where in a step it
    arrived. Its prompt shows in the others' steps, unless it runs alone.
    """
    draws = [draw._replace(output=probe.tokens) for draw, probe in sent]
    requests = lay_out(draws, setup.capacity.block_size)
    due_s = np.array([probe.sent_s - sent[0][1].sent_s for _, probe in sent])
    measured_s = sum(p.latest_s - (p.times[0] if running > 1 else p.sent_s) for _, p in sent)

    def excess_s(factor: float) -> float:
        served = setup.slowed(factor).serve(requests, due_s).requests
        times = client_times(served, setup.profile.front_end)
        return float(times["e2e"].sum() - (times["ttft"].sum() if running > 1 else 0) - measured_s)

    if excess_s(1 / _FURTHEST) * excess_s(_FURTHEST) > 0:
        return _FURTHEST - 1
    return float(brentq(excess_s, 1 / _FURTHEST, _FURTHEST, xtol=1e-4)) - 1
