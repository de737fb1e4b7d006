"""Run one stage: send its load, sample the server beside it, and record both as they come."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from analysis.run.schema import ClientRow, Ending, Run, ServerRow, Stage
from analysis.run.script import supply_of
from analysis.run.writer import RunWriter
from harness.experiments.progress import Show, activity, say
from harness.load.crew import Crew, start_crew
from harness.load.job import CANCEL, FINISH, Job, Target, Update
from harness.machines.local import Machines
from harness.servers.fleet import Fleet
from harness.telemetry.metrics import histogram_rows
from workloads.draws import Draw
from workloads.traffic import Supply, Traffic

# A scrape costs the API server 13 to 24 ms, so scraping faster would disturb what is measured.
_SAMPLE_EVERY_S = 1.0
_DRAIN_LIMIT_S = 30
_FAILURES_TO_STOP = 50


class Stopped(Exception):
    """A stage ended early, so the experiment cannot go on. The run folder says why."""


@dataclass(frozen=True)
class Plan:
    """When a stage should end: in `left_s` if that is known, or now, by giving an `order`."""

    left_s: float | None = None
    order: bytes = b""


# Rows, by table.
Sampled = dict[str, Sequence[tuple[object, ...]]]
Planner = Callable[[list[ClientRow]], Plan]
Work = Callable[[Show], Coroutine[None, None, tuple[Ending, str]]]


async def _cancel(task: "asyncio.Task[object]") -> None:
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


@dataclass
class Bench:
    writer: RunWriter
    fleet: Fleet
    target: Target
    machines: Machines
    # For each of the run's workloads.
    traffic: Sequence[Traffic]
    origin: float
    # Set by Ctrl-C.
    interrupted: asyncio.Event
    # The folders of the runs that this one's suite has made on the same server.
    earlier: Sequence[Path] = ()
    engines: list[ServerRow] = field(default_factory=list)
    # The lengths of the present stage's answers so far, if the model chooses them.
    answers: list[int] = field(default_factory=list)
    # A guess at the saturated step time, used only to tell the user how long things will take.
    rough_step_s: float = 0.04

    @property
    def run(self) -> Run:
        return self.writer.run

    @property
    def first_engine(self) -> int | None:
        """What to give a stage that should load one engine only."""
        return 0 if self.run.server.capacity.engines > 1 else None

    async def run_stage(
        self,
        label: str,
        stage: Stage,
        planner: Planner,
        cohort: Sequence[Draw] = (),
        supply: Supply | None = None,
        salt: int | None = None,
        seed: tuple[int, ...] = (),
    ) -> int:
        """Returns the stage's number, with the server drained. Raises Stopped.

        A stage that a resumed run has already finished is not sent again.
        """
        if (earlier := self._finished(stage)) is not None:
            say(f"{label}: already done")
            return earlier
        self.answers.clear()
        number = len(self.run.stages)
        stage.cohort = len(cohort)
        job = Job(
            self.target,
            stage.load,
            supply or self._supply(stage),
            list(cohort),
            seed or (self.run.settings.seed, number),
            self.origin,
            salt or secrets.randbits(60),
            pinned=stage.engine is not None,
        )

        async def send(show: Show) -> tuple[Ending, str]:
            sampler = asyncio.create_task(self._keep_sampling())
            try:
                async with start_crew(job, self.machines.hire, self.machines.workers) as crew:
                    stage.workers = len(crew.workers)
                    stage.clock_error_s = max(each.clock_error_s for each in crew.workers)
                    return await _Watch(self, number, crew, planner, show).follow(sampler)
            except ChildProcessError as error:
                return "client_failed", str(error)
            finally:
                await _cancel(sampler)

        await self._record(label, stage, send)
        return number

    async def run_work(self, label: str, stage: Stage, work: Work) -> None:
        """A stage that sends its own requests, and samples when it chooses. Raises Stopped."""

        async def until_interrupted(show: Show) -> tuple[Ending, str]:
            working = asyncio.create_task(work(show))
            interrupt = asyncio.create_task(self.interrupted.wait())
            await asyncio.wait([working, interrupt], return_when=asyncio.FIRST_COMPLETED)
            await _cancel(interrupt)
            await _cancel(working)
            return ("interrupted", "") if working.cancelled() else working.result()

        await self._record(label, stage, until_interrupted)

    async def _record(self, label: str, stage: Stage, work: Work) -> None:
        if self.interrupted.is_set():
            raise Stopped
        self.run.stages.append(stage)
        self.writer.save_manifest()
        await self.sample()
        with activity(label) as show:
            ending = await work(show)
        if ending[0] == "done":
            await self.drain()
        stage.ending, stage.detail = ending
        self.writer.save_manifest()
        if stage.ending != "done":
            raise Stopped

    def _finished(self, wanted: Stage) -> int | None:
        def identity(stage: Stage) -> object:
            pace = stage.load.rate, stage.load.replay_speed
            return stage.purpose, stage.workload, stage.phase, stage.engine, pace

        for number, stage in enumerate(self.run.stages):
            # A new server needs warming up again.
            done = stage.ending == "done" and not stage.superseded and stage.purpose != "warmup"
            if done and identity(stage) == identity(wanted):
                return number
        return None

    def _supply(self, stage: Stage) -> Supply:
        if stage.workload is None:
            return Supply()
        workload, traffic = self.run.workloads[stage.workload], self.traffic[stage.workload]
        phases = workload.phases if stage.phase is None else [self.run.mix_of(stage)]
        return supply_of(traffic, phases, stage.load)

    async def sample(self, *, buckets: bool = False) -> Sampled:
        """`buckets` is for a watch, which has only the server's word for the latencies."""
        tables: Sampled = {}
        if self.run.server.has_metrics:
            time_s, self.engines = await self.fleet.scrape(self.origin)
            tables["server"] = self.engines or [ServerRow(time_s)]
            if self.run.verb == "watch" and self.engines:
                tables["histogram"] = histogram_rows(self.fleet.pages, time_s, buckets=buckets)
        if self.run.gpus:
            time_s = round(monotonic() - self.origin, 6)
            tables["gpu"] = await self.machines.sample(self.run.gpus, time_s)
        for name, rows in tables.items():
            self.writer.append(name, len(self.run.stages) - 1, rows)
        return tables

    async def _keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_EVERY_S - monotonic() % _SAMPLE_EVERY_S + 0.01)
            await self.sample()

    async def drain(self) -> None:
        """Wait until the server has dropped what we cancelled, so none of it leaks onward."""
        deadline = monotonic() + (1 if self.run.settings.allow_busy else _DRAIN_LIMIT_S)
        while True:
            await asyncio.sleep(0.2 if self.run.server.has_metrics else 1)
            await self.sample()
            busy = any(engine.running or engine.waiting for engine in self.engines)
            last = self.run.stages[-1].purpose == "load" and self.run.verb == "run"
            if not busy or last or monotonic() > deadline or self.interrupted.is_set():
                return


class _Watch:
    """Records the workers' updates, and stops them when the plan or a fault says so."""

    def __init__(self, bench: Bench, number: int, crew: Crew, planner: Planner, show: Show) -> None:
        self._bench, self._number, self._crew = bench, number, crew
        self._planner, self._show = planner, show
        self._rows: list[ClientRow] = []
        self._order = b""
        self._last_error = ""
        self._failed_in_a_row = self._failed_when_checked = 0
        self._health_checked_at = -math.inf

    async def follow(self, sampler: "asyncio.Task[None]") -> tuple[Ending, str]:
        ending: tuple[Ending, str] | None = None
        async for update in self._crew.updates():
            if sampler.done():
                sampler.result()  # Raises what stopped it, such as a full disk.
            self._record(update)
            if self._order == CANCEL:
                continue
            ending = await self._fault(update)
            plan = Plan(order=CANCEL) if ending else self._planner(self._rows)
            if plan.order and plan.order != self._order:
                self._order = plan.order
                self._crew.order(plan.order)
            self._show(None if self._order == FINISH else plan.left_s, self._state(update.client))
        if self._crew.loss:
            return ending or ("client_failed", self._crew.loss)
        if not ending and self._last_error and (dead := await self._bench.fleet.dead()):
            ending = "server_died", self._about(dead)
        return ending or ("done", "")

    def _record(self, update: Update) -> None:
        writer = self._bench.writer
        self._rows.append(update.client)
        writer.append("client", self._number, [update.client])
        if update.requests:
            writer.append_requests(self._number, update.requests, update.chunk_times)
        for request in update.requests:
            if request.status == "failed":
                # The first of a series of failures is the one that names the cause.
                self._last_error = self._last_error if self._failed_in_a_row else request.error
                self._failed_in_a_row += 1
            elif request.status == "ok":
                self._failed_in_a_row = 0
                stage = self._bench.run.stages[self._number]
                if self._bench.run.is_natural(stage) and request.request >= stage.cohort:
                    self._bench.answers.append(request.output_tokens or 1)

    async def _fault(self, update: Update) -> tuple[Ending, str] | None:
        if self._bench.interrupted.is_set():
            return "interrupted", ""
        if update.fault:
            return "client_failed", update.fault
        if update.silence_s > (limit_s := self._bench.run.settings.stall_timeout_s):
            return "stalled", f"{limit_s:g} s"
        # The user's own load may be meant to overflow a bounded queue; a measurement of μ is not.
        ok, failed = update.client.ok, update.client.failed
        lenient = self._bench.run.stages[self._number].purpose == "load"
        hopeless = failed >= _FAILURES_TO_STOP and (not ok if lenient else failed > ok / 10)
        worrying = failed > self._failed_when_checked or self._bench.fleet.one_is_silent
        if hopeless or (worrying and monotonic() > self._health_checked_at + 1):
            dead = await self._bench.fleet.dead()
            self._health_checked_at, self._failed_when_checked = monotonic(), failed
            if dead or hopeless:
                return "server_died" if dead else "failing", self._about(dead)
        return None

    def _about(self, dead: Sequence[int]) -> str:
        server, cause = self._bench.run.server, self._last_error or "it stopped answering"
        if not (dead and server.more_urls):
            return cause
        return f"{' and '.join(f'replica {i} at {server.urls[i]}' for i in dead)}: {cause}"

    def _state(self, row: ClientRow) -> str:
        parts = [f"{row.ok:,} done", f"{row.unstarted:,} waiting"]
        if row.failed:
            parts.append(f"{row.failed:,} failed")
        if usage := [e.kv_usage for e in self._bench.engines if e.kv_usage is not None]:
            parts.append(f"KV {sum(usage) / len(usage):.0%}")
        return ", ".join(parts)
