"""The tables that a live run would record, from the simulated scheduler on an unsteady machine."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy.signal import lfilter

from analysis.measure.steady import Steady, steady
from analysis.run.profile import read_profile
from analysis.run.schema import ClientRow, Load, Stage
from analysis.theory.backlog import backlog_for, steady_start
from analysis.theory.setup import Setup
from analysis.theory.simulation import Records, Requests, lay_out
from workloads.draws import Draw, draw
from workloads.lengths import Floats
from workloads.model import Mix
from workloads.spec import open_source
from workloads.traffic import Synthetic

PROFILE = read_profile(Path(__file__).parents[1] / "harness/policies/virtual-a100.json")
NODE = Setup(PROFILE, PROFILE.server.capacity)
# The machine's speed wanders by this much, and remembers for this long.
WANDER, MEMORY_S = 0.02, 1.0
_TICK_S = 0.1
_TURNAROUND_S = 0.003


def mix_of(name: str) -> Mix:
    source = open_source(name)
    assert isinstance(source, Synthetic)
    return source.workload.phases[0]


MIX = mix_of("mini-1:1")  # Its lengths are uniform.
_ONE = lay_out([Draw(1, 1)], NODE.capacity.block_size)


@dataclass(frozen=True)
class Clock:
    """Between the time that steps would take on a steady machine, and the time that they do."""

    steady_s: Floats
    wall_s: Floats

    @classmethod
    def drawn(cls, seed: Sequence[int], length_s: float) -> "Clock":
        kept = np.exp(-_TICK_S / MEMORY_S)
        shocks = np.random.default_rng(seed).standard_normal(int(1.2 * length_s / _TICK_S) + 200)
        pace = 1 + WANDER * lfilter([np.sqrt(1 - kept**2)], [1, -kept], shocks)[100:]
        return cls(
            np.arange(len(pace), dtype=float) * _TICK_S, (np.cumsum(pace) - pace[0]) * _TICK_S
        )

    def wall(self, steady_s: Floats) -> Floats:
        return np.interp(steady_s, self.steady_s, self.wall_s)

    def steady(self, wall_s: Floats) -> Floats:
        return np.interp(wall_s, self.wall_s, self.steady_s)


def requests(seed: Sequence[int], count: int) -> Requests:
    """As lay_out would give them for independent draws, without an object for each."""
    (kind,), block = MIX.classes, NODE.capacity.block_size
    random, records = np.random.default_rng(seed), np.repeat(_ONE.records, count)
    prompts, outputs = (
        random.integers(each.low, each.high + 1, count) for each in (kind.prompts, kind.outputs)
    )
    records["prompt"] = records["length"] = prompts
    records["total"] = prompts + outputs
    blocks = -(-records["total"] // block)
    records["table"] = blocks.cumsum() - blocks
    return dataclasses.replace(_ONE, records=records, firsts=count, blocks=int(blocks.sum()))


def _steady(done: Records, clock: Clock, load: Load) -> Steady:
    sent_s, first_s, last_s = (clock.wall(done[f"{each}_s"]) for each in ("sent", "first", "last"))
    output = done["total"] - done["prompt"]
    columns = {"request": np.arange(len(done)), "status": "ok", "scheduled_s": sent_s}
    columns |= {"first_token_s": first_s, "last_token_s": last_s, "end_s": last_s}
    table = pd.DataFrame(columns | {"output_tokens": output, "chunks": output})
    found = steady(table, Stage(purpose="load", load=load))
    assert found
    return found


def at_rate(sent: Requests, unit_gaps: Floats, rate: float, seed: Sequence[int]) -> Steady:
    due_s = np.cumsum(unit_gaps) / rate
    clock = Clock.drawn(seed, due_s[-1] + 60)
    return _steady(NODE.serve(sent, clock.steady(due_s)).requests, clock, Load(rate=rate))


def at_once(sent: Requests, concurrency: int, speed: float, seed: Sequence[int]) -> Steady:
    """A closed loop, as slots whose next request is always ready. Half the requests, by chance,
    hold theirs a step longer, as when a client's next request just misses a step."""
    records = sent.records.copy()
    late = np.random.default_rng([*seed, 1]).integers(0, 2, len(records))
    records["total"] += late * (records["total"] % sent.block_size > 0)
    setup = Setup(PROFILE, replace(NODE.capacity, max_num_seqs=concurrency)).slowed(1 / speed)
    done = setup.serve(dataclasses.replace(sent, records=records), backlog=1).requests
    done["first_s"] += _TURNAROUND_S
    done["sent_s"][concurrency:] = np.sort(done["last_s"])[:-concurrency]
    return _steady(done, Clock.drawn(seed, done["last_s"].max()), Load(concurrency=concurrency))


def saturated(seed: Sequence[int], count: int) -> tuple[Stage, list[ClientRow]]:
    cohort, backlog = steady_start(MIX, NODE.capacity, [*seed, 2]), backlog_for(MIX, NODE.capacity)
    draws = [*cohort, *islice(draw(MIX, [*seed, 0], evenly=True), count)]
    run = NODE.serve(lay_out(draws, NODE.capacity.block_size), backlog=backlog)
    done, ends_s = run.requests, run.steps["end_s"]
    clock = Clock.drawn(seed, run.last_begun_s)
    wall_s = np.arange(0, run.last_begun_s * 0.95, _TICK_S, dtype=np.float64)
    now_s = clock.steady(wall_s)[:, None]
    # A request's tokens are spread evenly over the steps from its first to its last.
    step, first, last = (
        np.searchsorted(ends_s, each, side="right")
        for each in (now_s, done["first_s"], done["last_s"])
    )
    started, ended = step >= first, step >= last
    output = (done["total"] - done["prompt"]) * ((step - first + 1) / (last - first + 1)).clip(0, 1)
    running = (started & ~ended).sum(axis=1)
    columns = (
        wall_s,
        started.sum(axis=1) + backlog,
        running + backlog,
        np.full(len(wall_s), backlog),
        (~started[:, : len(cohort)]).sum(axis=1),
        ended.sum(axis=1),
        np.zeros(len(wall_s)),
        started @ done["prompt"],
        output.sum(axis=1),
        (output * (done["prompt"] + (output + 1) / 2)).sum(axis=1),
    )
    stage = Stage(purpose="saturate", load=Load(backlog=backlog), cohort=len(cohort))
    return stage, [ClientRow._make((*row, 0, 0)) for row in np.column_stack(columns).tolist()]
