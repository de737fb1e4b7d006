"""Learn from a few requests whether a server behaves as the theory assumes, and then its limits."""

import contextlib
from statistics import median

from msgspec.structs import replace

from analysis.run.schema import Departure
from harness.experiments.bench import Bench
from harness.experiments.prepare import find_token_budget, learn
from harness.experiments.rig import Rig, find_slots
from harness.experiments.stopwatch import NoRoom, Stopwatch
from harness.load.probes import Prober
from workloads.draws import Draw

_SHORT_PROMPT, _LONG_PROMPT = 100, 2048
_QUIET_STEPS, _PINNED_REQUESTS, _TRIES = 12, 6, 5
# So many tokens of prompts make steps at least this much longer on any engine that computes them.
_TELLING_TOKENS, _SLOWED = 1000, 1.08
# Steps must lengthen by this much to show whether another engine's lengthen with them.
_CONTRAST = 1.25


async def find_limits(bench: Bench, *, count_slots: bool) -> int:
    """Returns how many small requests can run at once, or 0 if they were not counted."""
    stream_interval = await _recognise(bench)
    server = bench.run.server
    if server.ignores_rank:
        return 0
    # Too few slots would pass for a small budget, so they are counted first.
    slots = await find_slots(bench) if count_slots and not server.capacity.unpredictable else 0
    await find_token_budget(bench, stream_interval)
    return slots


async def find_missing_budget(bench: Bench) -> None:
    """For a run that needs no profile. Slots can be counted only on an idle server."""
    if not bench.run.server.capacity.token_budget:
        await find_limits(bench, count_slots=not bench.run.settings.allow_busy)


async def _recognise(bench: Bench) -> int:
    """Record what was seen, and return how many tokens the server sends in a chunk."""
    if bench.run.server.capacity.departure in ("sglang", "disaggregated"):
        return 1
    trial = _Trial(Rig(bench))
    await trial.rig.run("Checking how the server behaves", "recognise", trial.run, alone=False)
    return trial.stream_interval


class _Trial:
    def __init__(self, rig: Rig) -> None:
        self.rig, self._bench, self.stream_interval = rig, rig.bench, 1
        self._long_prompt = min(_LONG_PROMPT, rig.limits.longest // 2)
        self._long_prompts = min(_LONG_PROMPT, rig.limits.kv_tokens // 2) // self._long_prompt

    async def run(self) -> None:
        with contextlib.suppress(NoRoom):
            watch = await self.rig.stopwatch(self._fitting(_SHORT_PROMPT))
            await watch.time_decoding(0, _QUIET_STEPS)
            self.stream_interval = watch.tick_steps
            server = self._bench.run.server
            if server.capacity.max_num_seqs == 1:
                return
            if server.capacity.engines > len(server.urls) and await self._ignores_rank():
                self._bench.run.server = replace(server, ignores_rank=True)
            elif departure := await self._departure(watch):
                learn(self._bench, "departure", departure)

    def _fitting(self, prompt: int) -> int:
        return max(min(prompt, self._long_prompt), self.rig.limits.shortest)

    async def _departure(self, watch: Stopwatch) -> Departure:
        server = self._bench.run.server
        if not server.has_metrics and server.capacity.engines == 1:
            return "disaggregated" if await self._prompts_are_free(watch) else ""
        if server.capacity.unpredictable:
            return ""
        if server.capacity.engines > 1 and await self._is_lock_step(watch):
            return "lock_step"
        if await self._miscounts_kv(watch):
            return "kv_accounting"
        # A window shows only in a request that is longer.
        self.rig.prober.cancel_all()
        await self._bench.drain()
        watch = await self.rig.stopwatch(self._fitting(_LONG_PROMPT))
        return "kv_accounting" if await self._miscounts_kv(watch) else ""

    async def _ignores_rank(self) -> bool:
        """The witness keeps the first engine busy, so a balancer would choose any other."""
        prober, before = self.rig.prober, self._bench.engines
        prompt = self._fitting(_SHORT_PROMPT)
        probes = [await prober.send(Draw(prompt, 1)) for _ in range(_PINNED_REQUESTS)]
        await prober.until(lambda: all(probe.ended and not probe.error for probe in probes))
        await self._bench.sample()
        taken = [
            (now.prompt_tokens or 0) - (then.prompt_tokens or 0)
            for then, now in zip(before, self._bench.engines, strict=False)
        ]
        # Others' requests would add to every engine's count, but never take from the first's.
        return sum(taken[1:]) >= prompt and taken[0] < (_PINNED_REQUESTS + 1) * prompt

    async def _miscounts_kv(self, watch: Stopwatch) -> bool:
        """Whether the cache's gauge is far from the witness's tokens, while it runs alone."""
        capacity = self._bench.run.server.capacity
        await watch.wait(3)
        least = watch.context - 3
        await self._bench.sample()
        await watch.wait(3)
        for row in self._bench.engines[:1]:
            if row.running == 1 and row.kv_usage and capacity.kv_tokens:
                most = watch.context + 2 * capacity.block_size
                return not 0.97 * least <= row.kv_usage * capacity.kv_tokens <= 1.03 * most
        return False

    async def _prompts_are_free(self, watch: Stopwatch) -> bool:
        """Whether the witness keeps its pace while long prompts are computed."""
        if self._long_prompt * self._long_prompts < _TELLING_TOKENS:
            return False
        return median([(await self._slowdowns(watch))[0] for _ in range(_TRIES)]) < _SLOWED

    async def _is_lock_step(self, watch: Stopwatch) -> bool:
        """Whether a prompt on the first engine slows the second's steps as much as the first's."""
        server, limits = self._bench.run.server, self.rig.limits
        place = (0, 1) if server.capacity.engines > len(server.urls) else (1, None)
        neighbour = Prober(self._bench.target, limits.longest, *place)
        try:
            other = await Stopwatch.start(neighbour, limits, limits.shortest)
            await other.time_decoding(0, _QUIET_STEPS)
            await watch.time_decoding(0, _QUIET_STEPS)
            seen = [await self._slowdowns(watch, other) for _ in range(_TRIES)]
        finally:
            neighbour.cancel_all()
        own, others = (median(each) for each in zip(*seen, strict=True))
        return bool(own > _CONTRAST and others - 1 > 0.7 * (own - 1))

    async def _slowdowns(self, *watches: Stopwatch) -> list[float]:
        """How many times as long each one's steps take while the first is given long prompts."""
        for watch in watches:
            await watch.wait(1)
        before = [(watch.tick, watch.witness.latest_s) for watch in watches]
        draws = [Draw(self._long_prompt, 1)] * self._long_prompts
        for probe in [await self.rig.prober.send(draw) for draw in draws]:
            await watches[0].started(probe, _LONG_PROMPT)
        for watch in watches:
            await watch.wait(1)
        return [
            (watch.witness.latest_s - began_s) / (watch.tick - tick) / watch.step_s
            for watch, (tick, began_s) in zip(watches, before, strict=True)
        ]
