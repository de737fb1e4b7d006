"""Choose which steps a calibration times, within the time allowed.

The first round times every size of step with nothing else in it. Each later round is a ladder. At
every rung it holds more requests decoding, and times their steps alone and beside prompts.
"""

import math
from collections.abc import Sequence
from itertools import count, cycle
from statistics import median
from time import monotonic
from typing import NamedTuple

from analysis.run.profile import Step, Timing
from analysis.theory.graphs import jump_sizes, largest_graph
from analysis.theory.typical import Typical
from harness.experiments.rig import Rig
from harness.experiments.stopwatch import PHASES, Stopwatch, chunks
from workloads.draws import Draw

USUAL_CONTEXT = 8000
# How long one timing should last, and the most steps of prefill in it.
_DECODING_S, _TRAIN_S, _TRAIN_STEPS = 0.2, 0.2, 6
_STREAMS, _SLOWEST_STREAM_S = 56, 3e-4
# The share of the cache that held requests may fill. Prompts need the rest.
_FILL = 0.97
# About how many steps a rung takes, and so how much a request grows during one.
_RUNG_STEPS = 50
# Each held request's context in the two small ladders, and the most context that they fill.
_CHAT, _PAGE, _SMALL_FILL = 300, 1500, 24_000
# Of the requests that a rung adds, so many are timed as they start.
_TIMED_ADDITIONS = 2
_GOLDEN = (5**0.5 - 1) / 2


class Rung(NamedTuple):
    running: int
    # Of all the running requests together.
    context: float


def most_streams(step_s: float) -> int:
    """How many requests may stream at once: few enough for any front end to keep up."""
    return min(_STREAMS, max(round(step_s / _SLOWEST_STREAM_S), 1))


def _spread(low: int, high: int, per_doubling: float) -> list[int]:
    """Sizes from `low` to `high`, in an order of which any beginning covers the range."""
    if high <= low:
        return [high] if high == low else []
    last = math.ceil(per_doubling * math.log2(high / low))
    order = sorted(range(last + 1), key=lambda index: f"{index:08b}"[::-1])
    return list(dict.fromkeys(round(high * (low / high) ** (index / last)) for index in order))


class Rounds:
    def __init__(self, rig: Rig, slots: int, context: int, step_s: float) -> None:
        """`context` is the longest prompt to time, and `step_s` a guess at a step of one token."""
        limits = rig.limits
        self._rig, self._limits, self._context = rig, limits, context
        # Each running request takes a token of the budget, and prompts need some too.
        self._slots = max(min(slots, limits.token_budget * 7 // 8), 1)
        self.jumps, self._largest_graph = jump_sizes(slots), largest_graph(slots)
        self._levels, self._draws = count(1), count(1)
        # Users set budgets to powers of two, so steps of those sizes are the commonest.
        budgets = {min(1 << power, limits.token_budget) for power in range(8, 15)}
        self._budgets = cycle(sorted(budgets, reverse=True))
        # To keep to the time allowed: a step of one token, the latest step, and a prompt's token.
        self.least_step_s, self._step_s, self._token_s = step_s, step_s, 0.0
        # The steps from one tick to the next: more than 1 with --stream-interval.
        self._tick_steps = 1
        self._deadline = 0.0
        self._delays: list[int] = []

    @property
    def async_scheduling(self) -> bool | None:
        """Whether prompts were seen to miss a second step, which had already been planned."""
        return median(self._delays) > 2 if self._delays else None

    async def time_all(self, deadline: float) -> None:
        """Each call draws other sizes. A round may use what those before it have left."""
        shares = {
            self._alone: 0.21,
            self._crowded: 0.14,
            self._chats: 0.08,
            self._pages: 0.09,
            self._filled: 0.48,
        }
        left = 1.0
        for timed, share in shares.items():
            self._deadline = monotonic() + (deadline - monotonic()) * share / left
            left, self._step_s = left - share, self.least_step_s
            await timed()

    async def time_long_prompts(self) -> None:
        """Those past USUAL_CONTEXT, for however long they take."""
        if self._context <= USUAL_CONTEXT:
            return
        self._deadline, rungs = math.inf, [Rung(1, 0)]
        for prompt in sorted(_spread(2 * USUAL_CONTEXT, self._context, 0.7)) or [self._context]:
            if self._slots < 3 or prompt > 0.8 * self._limits.kv_tokens:
                await self._time_idle(next(self._levels), prompt)
            else:
                rungs.append(Rung(min(len(rungs) + 1, self._slots - 1), rungs[-1].context + prompt))
        await self._climb(rungs, self._context)

    async def time_typical(self, load: Typical) -> None:
        """The steps that a saturated engine has under this load, for however long they take."""
        self._deadline, limits = math.inf, self._limits
        running = max(min(load.running, self._slots - 1), 1)
        longest = min(limits.longest - min(3 * _RUNG_STEPS, limits.longest // 2), self._context)
        async with self._rig.round():
            first = min(load.mean_context, _FILL * limits.kv_tokens / 2)
            watch, level = (
                await self._rig.stopwatch(self._length(first, longest)),
                next(self._levels),
            )
            await self._reach(watch, level, Rung(running, running * load.mean_context), longest)
            await self._decode(watch, level)
            tokens = min(load.prefill_tokens, watch.chunk_tokens)
            for share in (1, 0.6, 1) if self._slots > 1 else ():
                prompts = math.ceil(share * tokens / load.prompt)
                await self._train(
                    watch, level, round(share * tokens), 2 * _TRAIN_S, prompts=prompts
                )

    async def time_streaming(self, deadline: float, *, ahead: bool) -> tuple[int, float]:
        """A number of streams, and what the front end adds to a first token beside them."""
        limits, steps = self._limits, 6 * PHASES
        self._deadline, self._step_s = deadline, self.least_step_s
        streams = min(
            most_streams(self._step_s), self._slots - 2, self._most_running(limits.shortest + steps)
        )
        if streams >= _STREAMS // 3 and self._has_time(0, steps):
            async with self._rig.round():
                watch = await self._rig.stopwatch(limits.shortest)
                return streams, await watch.time_front_end(streams, ahead=ahead)
        return 1, 0.0

    async def _alone(self) -> None:
        """Every size of step with nothing else in it, and what the front end adds."""
        limits, usual = self._limits, min(self._context, USUAL_CONTEXT)
        chunk = min(limits.token_budget - 1, self._context)
        sizes = _spread(min(max(limits.shortest, 6), chunk), chunk, 2.5)
        if self._slots == 1:
            for prompt in sizes + _spread(min(2 * chunk, usual), usual, 1):
                if self._has_time(prompt):
                    await self._time_idle(0, prompt)
            return
        for prompt in _spread(limits.shortest, min(chunk, 1024), 0.8) * 2:
            # These may take only a small part of the round, though the first is always needed.
            if not self._token_s or self._has_time(4 * prompt, 100):
                await self._time_idle(0, prompt)
        # With the witness's token, these fill a tile and spill over.
        edges = [n + past for n in self.jumps if n < chunk for past in (-1, 0)]
        edges = [prompt for prompt in edges if prompt >= limits.shortest]
        # A jump rests on these alone, so they are timed again, in case one timing is disturbed.
        again = [prompt for prompt in edges if prompt in (255, 256)]
        # The jump past the largest graph is added to most steps under a smaller max_num_seqs.
        eager = [prompt for prompt in edges if self._largest_graph - prompt in (0, 1)]
        wanted = [*sizes[:12], *edges, *sizes[12:], *again, *eager * 2, *edges, *again, *eager]
        while wanted and self._has_time(0):
            before = len(wanted)
            async with self._rig.round():
                watch = await self._rig.stopwatch(limits.shortest)
                await self._decode(watch, 0)
                self.least_step_s = watch.step_s
                while wanted and len(watch.delays) < 3 and not self._delays:
                    self._rig.timings.append(await watch.time_prompt(0, wanted.pop(0)))
                self._delays += watch.delays
                while wanted:
                    prompt = wanted.pop(0)
                    share = 1.5 if prompt in eager else 0.5
                    await self._train(watch, 0, prompt, share * _TRAIN_S)
            if len(wanted) == before:
                break

    async def _crowded(self) -> None:
        """Many requests with little context."""
        # Each request adds a token to every step.
        affordable = self._affordable_tokens() / (_RUNG_STEPS + self._limits.shortest)
        most = min(self._most_running(self._limits.shortest), round(3 * affordable))
        await self._climb([Rung(running, 0) for running in self._counts(8, most, 1.2)])

    async def _chats(self) -> None:
        await self._of_one_length(_CHAT, 10)

    async def _pages(self) -> None:
        await self._of_one_length(_PAGE, 2)

    async def _of_one_length(self, length: int, fewest: int) -> None:
        length = min(length, self._limits.longest // 2)
        most = round(min(_SMALL_FILL, self._affordable_tokens()) / length)
        counts = self._counts(fewest, min(most, self._most_running(length)), 0.65)
        await self._climb([Rung(running, running * length) for running in counts])

    async def _filled(self) -> None:
        """Long documents until the cache is full, and then ever more short requests among them.

        A saturated engine's cache is usually full, with any number of requests in it.
        """
        limits = self._limits
        tokens = min(_FILL * limits.kv_tokens, self._affordable_tokens())
        growth = min(20 * _RUNG_STEPS + round(tokens / limits.token_budget), limits.longest // 2)
        longest = max(min(limits.longest - growth, self._context, USUAL_CONTEXT, tokens / 2), 1)
        most = max(min(self._slots * 3 // 4, round(tokens / (2 * _CHAT))), 3)
        documents = min(math.ceil(tokens / longest), most)
        counts = {*self._counts(1, documents, 0.9), *self._counts(documents, most, 2)}
        rungs = [Rung(running, min(running * longest, tokens)) for running in sorted(counts)]
        # The way down costs no prefill, and passes through a cache that is partly full.
        down = {3: 0.75, 5: 0.5, 10: 0.3}
        rungs += [Rung(most // n, share * tokens) for n, share in down.items() if most // n > 2]
        await self._climb(rungs, round(longest))

    def _most_running(self, length: int) -> int:
        limits = self._limits
        return int(_FILL * limits.kv_tokens) // (length + limits.block_size + 2 * _RUNG_STEPS)

    def _affordable_tokens(self) -> float:
        return max(0.5 * (self._deadline - monotonic()) / max(self._token_s, 1e-9), 1)

    def _counts(self, fewest: int, most: int, per_doubling: float) -> list[int]:
        """The numbers running at a ladder's rungs. A slow server gets fewer rungs."""
        # A slot stays free for the prompts that are timed.
        most = max(min(most, self._slots - 1), 1)
        affordable = 0.5 * (self._deadline - monotonic()) / self._steps_s(_RUNG_STEPS)
        counts = _spread(min(fewest, most), most, per_doubling)
        return sorted(counts[: max(round(affordable), 2)])

    async def _climb(self, rungs: Sequence[Rung], longest: int = USUAL_CONTEXT) -> None:
        """If the held requests run out of room, it starts again at the rung that it had reached."""
        limits, left = self._limits, list(rungs)
        longest = min(longest, limits.longest - min(3 * _RUNG_STEPS, limits.longest // 2))
        while left and self._has_time(left[0].context, _RUNG_STEPS // 2):
            before = len(left)
            async with self._rig.round():
                first = self._length(left[0].context / left[0].running, longest)
                watch = await self._rig.stopwatch(first)
                while left:
                    if not self._has_time(
                        max(left[0].context - watch.context, 0), _RUNG_STEPS // 2
                    ):
                        return
                    level = next(self._levels)
                    await self._reach(watch, level, left[0], longest)
                    await self._time_rung(watch, level)
                    left.pop(0)
            if len(left) == before:
                left.pop(0)

    def _length(self, tokens: float, longest: int) -> int:
        return max(min(round(tokens), longest), self._limits.shortest)

    async def _reach(self, watch: Stopwatch, level: int, rung: Rung, longest: int) -> None:
        """Add or cancel requests. If the cache is full, new ones take the place of the longest."""
        limits = self._limits
        room = _FILL * limits.kv_tokens - rung.running * (limits.block_size + _RUNG_STEPS)
        if rung.context:
            newcomers = max(rung.running - watch.running, 0) * limits.shortest
            most = rung.context if rung.running < watch.running else room - newcomers
            await watch.release(rung.running, most)
        if (more := rung.running - watch.running) <= 0:
            return
        prompt = self._length((min(rung.context, room) - watch.context) / more, longest)
        timed = min(more, _TIMED_ADDITIONS) if prompt > _CHAT // 2 else 0
        if more > timed:
            await watch.hold(more - timed, prompt)
        for _ in range(timed):
            # Their last chunks should differ in size, as those of real prompts do.
            varied = self._length(prompt - self._draw(1, min(prompt / 4, 2048)), longest)
            self._rig.timings.append(await watch.time_prompt(level, varied, keep=True))

    async def _time_rung(self, watch: Stopwatch, level: int) -> None:
        await self._decode(watch, level)
        if watch.running == self._slots:
            return
        await self._train(watch, level, self._draw(12, 200))
        await self._train(watch, level, next(self._budgets) - watch.running)
        limits, (_, shared) = self._limits, watch.prefix
        if limits.reuses_prefixes and shared > 2 * _CHAT and level % 2:
            # A late chunk of a long prompt, without the time that its early ones would take.
            cached = self._draw(shared / 10, shared) // limits.block_size * limits.block_size
            await self._train(watch, level, self._draw(50, 800), cached=cached)
        else:
            await self._train(watch, level, self._draw(300, 3000), prompts=self._draw(3, 20))

    async def _train(
        self,
        watch: Stopwatch,
        level: int,
        tokens: int,
        seconds: float = _TRAIN_S,
        *,
        prompts: int = 1,
        cached: int = 0,
    ) -> None:
        """Time steps that each hold `tokens` of prefill, shared among so many `prompts`."""
        limits = self._limits
        prompts = min(prompts, self._slots - watch.running, max(tokens // limits.shortest, 1))
        tokens = min(tokens, watch.train_room(prompts))
        prompt = min(tokens // prompts, self._context, limits.longest - cached - 1)
        repeats = min(
            max(round(seconds / (self._step_s + tokens * self._token_s)), 1), _TRAIN_STEPS
        )
        if self._tick_steps > 1:  # Too few ticks come to send at each.
            repeats = 1
        if prompt >= limits.shortest and self._has_time(repeats * tokens):
            timing = await watch.time_train(level, [prompt] * prompts, repeats, cached)
            self._rig.timings.append(timing)

    def _draw(self, low: float, high: float) -> int:
        """The next of a sequence that spreads evenly over the logarithm of the size."""
        return round(low * math.pow(high / low, next(self._draws) * _GOLDEN % 1))

    async def _decode(self, watch: Stopwatch, level: int) -> None:
        steps = min(max(round(_DECODING_S / self._step_s), 4), 24)
        self._rig.timings.append(await watch.time_decoding(level, steps))
        self._step_s, self._tick_steps = watch.step_s, watch.tick_steps

    async def _time_idle(self, level: int, prompt: int) -> None:
        probe = await self._rig.prober.send(Draw(prompt, 1))
        await self._rig.prober.until(lambda: probe.ended and not probe.error)
        seconds, empty = probe.latest_s - probe.sent_s, Step.decoding([])
        steps = (empty.with_chunk(*chunk) for chunk in chunks(prompt, self._limits.token_budget))
        self._rig.timings.append(Timing(level, seconds, tuple(steps), prompt))
        self._token_s = min(self._token_s or math.inf, seconds / prompt)

    def _has_time(self, prompt: float, steps: int = 6) -> bool:
        return monotonic() + self._steps_s(steps) + prompt * self._token_s < self._deadline

    def _steps_s(self, steps: int) -> float:
        """Every wait lasts until a tick, and a timing has one for about every third step."""
        return steps * self._step_s * max(self._tick_steps / 3, 1)
