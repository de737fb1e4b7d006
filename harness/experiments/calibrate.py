"""Calibrate: choose which steps to time, within the time allowed, and fit a profile to them."""

import math
from itertools import count
from statistics import median
from time import monotonic

from msgspec.structs import replace

from analysis.run.profile import Profile, Timing
from analysis.theory.fitting import TILE_EDGES, fit, held_out_error
from harness.experiments.bench import Bench
from harness.experiments.prepare import learn
from harness.experiments.progress import activity, say
from harness.experiments.provenance import now
from harness.experiments.rig import Rig
from harness.experiments.stopwatch import PHASES, Stopwatch, Uncalibrated, chunks
from workloads.draws import Draw

LIMIT_S = 90.0
USUAL_S = 45.0
USUAL_CONTEXT = 8000
# Kept back for the last timing to end and the server to drain.
_RESERVE_S = 8.0
# The shares of the time by which the parts before the last must be over.
_ALONE_BY, _CROWDED_BY = 0.27, 0.52
_DECODING_S = 0.3
_MIN_TIMINGS = 8
_STREAMS, _SLOWEST_STREAM_S = 56, 3e-4
_FILL = 0.85
# A request is given room to grow by this much while it is held.
_GROWTH = 60


async def calibrate(bench: Bench, slots: int, context: int, began: float) -> Profile:
    """Time prompts of up to `context` tokens too. The time allowed runs from `began`."""
    more = ", and more for its long prompts" * (context > USUAL_CONTEXT)
    say(f"Calibration takes at most {LIMIT_S:g} s in all{more}.")
    rig = Rig(bench)
    timer = _Timer(rig, slots, context, began + LIMIT_S - _RESERVE_S)
    await rig.run("Calibrating", "calibrate", timer.time_all)
    server_time_s = monotonic() - began
    with activity("Fitting the profile", quiet_under_s=3):
        found, error = fit(timer.timings), held_out_error(timer.timings)
    streams, lag_s = timer.streamed
    per_stream_s = max(lag_s - found.front_end.fixed_s, 0) / streams
    return Profile(
        cost=found.cost,
        error=min(error, 0.99),
        front_end=replace(found.front_end, per_stream_s=per_stream_s),
        covered=found.covered,
        context_tokens=context,
        server=bench.run.server,
        gpus=bench.run.gpus,
        created=now(),
        server_time_s=server_time_s,
        timings=tuple(timer.timings),
    )


def _spread(low: int, high: int, per_doubling: float) -> list[int]:
    """Sizes from `low` to `high`, in an order of which any beginning covers the range."""
    if high <= low:
        return [high] if high == low else []
    last = math.ceil(per_doubling * math.log2(high / low))
    order = sorted(range(last + 1), key=lambda index: f"{index:08b}"[::-1])
    return list(dict.fromkeys(round(high * (low / high) ** (index / last)) for index in order))


class _Timer:
    def __init__(self, rig: Rig, slots: int, context: int, deadline: float) -> None:
        limits, found = rig.limits, rig.bench.run.server.capacity.token_budget
        self._rig, self._limits, self._deadline = rig, limits, deadline
        # Each running request takes a token of the budget, and prompts need some too.
        self._slots = max(min(slots, limits.token_budget * 7 // 8), 1)
        # A budget that could not be found is at least a third of the cache.
        self._context = min(context, limits.longest - 1, limits.kv_tokens // (1 if found else 3))
        self._levels = count()
        # The latest step, and a prompt's token, roughly: for keeping to the time allowed.
        self._step_s, self._token_s = rig.bench.rough_step_s, 0.0
        self.timings = rig.timings
        # A number of streams, and what the front end added to a first token beside them.
        self.streamed = 1, 0.0

    async def time_all(self) -> None:
        now, left_s = monotonic(), self._deadline - monotonic()
        await self._alone(now + _ALONE_BY * left_s)
        await self._crowded(now + _CROWDED_BY * left_s)
        await self._streaming()
        await self._filled()
        # These come on top of the time allowed.
        for prompt in _spread(2 * USUAL_CONTEXT, self._context, 0.7) or [self._context]:
            if prompt > USUAL_CONTEXT:
                await self._time_idle(next(self._levels), prompt)
        if len(self.timings) < _MIN_TIMINGS:
            raise Uncalibrated("too few steps could be timed. Raise its --max-model-len")

    async def _alone(self, deadline: float) -> None:
        """Every size of step with nothing else in it, and what the front end adds."""
        limits, level = self._limits, next(self._levels)
        usual = min(self._context, USUAL_CONTEXT)
        chunk = min(limits.token_budget - 1, self._context)
        sizes = _spread(min(max(limits.shortest, 6), chunk), chunk, 4)
        long = _spread(min(2 * chunk, usual), usual, 1)
        idle = _spread(limits.shortest, min(chunk, 1024), 0.8) * 2 if self._slots > 1 else sizes
        for prompt in idle + long * (self._slots == 1):
            if self._has_time(
                deadline if self._slots == 1 else (monotonic() + deadline) / 2, prompt
            ):
                await self._time_idle(level, prompt)
        # With the witness's token, these fill a tile and spill over.
        edges = [n + past for n in TILE_EDGES if n < chunk for past in (-1, 0)]
        edges = [prompt for prompt in edges if prompt >= limits.shortest]
        # A jump rests on these alone, so they are timed thrice, to outvote one that is disturbed.
        wanted = [*sizes[:4], *long, *sizes[4:16], *edges, *sizes[16:], *edges, *edges]
        wanted *= self._slots > 1
        delays: list[int] = []
        while True:
            async with self._rig.round():
                watch = await self._rig.stopwatch(limits.shortest)
                watch.delays = delays
                await self._decode(watch, level)
                while wanted:
                    await self._prompt(watch, level, wanted.pop(0), deadline)
            if not wanted or monotonic() > deadline:
                break
        if delays and "async_scheduling" not in self._rig.bench.run.server.sources:
            # Sent just after a tick, a prompt misses the step that is running, and with async
            # scheduling the next one too.
            learn(self._rig.bench, "async_scheduling", median(delays) > 2)

    async def _crowded(self, deadline: float) -> None:
        """Many requests with little context."""
        limits = self._limits
        room = limits.kv_tokens // (limits.shortest + limits.block_size + _GROWTH)
        most = min(self._slots - 1, room)
        for index, running in enumerate(_spread(min(6, most), most, 1.5) if most > 1 else []):
            if not self._has_time(deadline, running * limits.shortest, 30):
                continue
            async with self._rig.round():
                watch = await self._rig.stopwatch(limits.shortest)
                await watch.hold(running - 1, limits.shortest)
                await self._level(watch, deadline, [60, 300] if index % 2 else [150, 1 << 30])

    async def _streaming(self) -> None:
        limits, steps = self._limits, 6 * PHASES
        room = limits.kv_tokens // (limits.shortest + limits.block_size + _GROWTH + steps)
        # Few enough for any front end to keep up, and off the edge of a tile.
        streams = min(self._slots - 2, room, _STREAMS, round(self._step_s / _SLOWEST_STREAM_S))
        if streams >= _STREAMS // 3 and self._has_time(self._deadline, 0, 8 * steps):
            async with self._rig.round():
                watch = await self._rig.stopwatch(limits.shortest)
                ahead = self._rig.bench.run.server.capacity.async_scheduling
                self.streamed = streams, await watch.time_front_end(streams, ahead=ahead)

    async def _filled(self) -> None:
        """The cache filled in three parts, as far as time allows."""
        limits = self._limits
        left_s = self._deadline - monotonic()
        tokens = min(_FILL * limits.kv_tokens, 0.6 * left_s / max(self._token_s, 1e-9))
        growth = min(limits.longest // 2, 300 + round(tokens / limits.token_budget))
        longest = min(limits.longest - growth, USUAL_CONTEXT)
        running = max(min(48, limits.kv_tokens // (5 * growth)), math.ceil(tokens / longest), 3)
        running = max(min(running, self._slots - 1), 1)
        prompt = min(tokens, 0.95 * limits.kv_tokens - running * growth) / running
        prompt = max(min(round(prompt), longest), limits.shortest)
        async with self._rig.round():
            watch = await self._rig.stopwatch(prompt)
            for part in (1, 2, 3) if running > 2 else (3,):
                more = round(running * part / 3) - len(watch.offsets)
                if not self._has_time(self._deadline, more * prompt, 20):
                    break
                if more:
                    await watch.hold(more, prompt)
                sizes = [1 << 30, 70 * part, 450, 25 * part, 150 * part, 900]
                await self._level(watch, self._deadline, sizes)

    async def _level(self, watch: Stopwatch, deadline: float, prompts: list[int]) -> None:
        level = next(self._levels)
        await self._decode(watch, level)
        for prompt in prompts * (self._slots > len(watch.offsets)):
            fitting = min(prompt, 2 * watch.chunk_tokens, watch.room(8), self._context)
            await self._prompt(watch, level, max(fitting, self._limits.shortest), deadline)
        if self._has_time(deadline, 0):
            await self._decode(watch, level)

    async def _decode(self, watch: Stopwatch, level: int) -> None:
        steps = min(max(round(_DECODING_S / self._step_s), 4), 24)
        self.timings.append(timing := await watch.time_decoding(level, steps))
        self._step_s = timing.seconds / len(timing.steps)

    async def _prompt(self, watch: Stopwatch, level: int, prompt: int, deadline: float) -> None:
        if self._has_time(deadline, prompt):
            self.timings.append(await watch.time_prompt(level, prompt))

    async def _time_idle(self, level: int, prompt: int) -> None:
        probe = await self._rig.prober.send(Draw(prompt, 1))
        await self._rig.prober.until(lambda: probe.ended and not probe.error)
        seconds, steps = probe.latest_s - probe.sent_s, chunks(prompt, self._limits.token_budget)
        self.timings.append(Timing(level, seconds, tuple(steps), prompt))
        self._token_s = min(self._token_s or math.inf, seconds / prompt)

    def _has_time(self, deadline: float, prompt: int, steps: int = 6) -> bool:
        return monotonic() + steps * self._step_s + prompt * self._token_s < deadline
