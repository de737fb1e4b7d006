"""A soak: lap after lap of one load. Each is a run, reduced to a line and then removed."""

import asyncio
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

import msgspec

from analysis.measure.drift import FEWEST_LAPS
from analysis.measure.lap import lap_of
from analysis.report.wording import duration, number
from analysis.run.manifest import save_json
from analysis.run.reader import load_run
from analysis.run.schema import MANIFEST, Capacity, Load, Stage
from analysis.run.soak import LAPS, SOAK, Lap, Soak, append_lap, read_soak
from analysis.theory.backlog import decoding_on_one
from harness.experiments import checks
from harness.experiments.bench import Bench, Plan
from harness.experiments.interrupts import Interrupts
from harness.experiments.progress import say
from harness.experiments.provenance import now
from harness.experiments.resume import check_same
from harness.experiments.serving import SERVER_LOG
from harness.experiments.session import Session, record, servers_of
from harness.load.process import reserve_sockets
from harness.servers.launch import Launched
from harness.telemetry.nvml import ecc_errors
from workloads.errors import InputError
from workloads.model import Workload

_USUAL_LAP_S, _USUAL_FEWEST = 900.0, 12
# Of the requests that the server could hold. Just short of full, so that p99 is not all queue.
_USUAL_FILL = 0.9
# Besides the first lap and the last, this many that went wrong are kept whole.
_TROUBLED_KEPT = 5
# It gives up after this many unusable laps, or a tenth of its length if that is more.
_PATIENCE = 6
_RETRY_S = 2


@dataclass(frozen=True)
class Soaking:
    """As an experiment, it is one lap."""

    folder: Path
    duration_s: float
    lap_s: float | None
    concurrency: int | None
    rate: float | None

    def expected_s(self, workloads: Sequence[Workload], capacity: Capacity, step_s: float) -> float:
        return self.duration_s

    @property
    def each_s(self) -> float:
        return self.lap_s or min(_USUAL_LAP_S, self.duration_s / _USUAL_FEWEST)

    async def __call__(self, bench: Bench) -> None:
        if not (self.folder / SOAK).exists():
            await self._begin(bench)
        soak, laps = read_soak(self.folder)
        check_same(self.folder, soak.run, bench.run)
        reserve_sockets(soak.load.concurrency or 0)
        left_s = self.duration_s - sum(lap.seconds for lap in laps if not lap.doubt)
        await bench.run_stage(
            f"Lap {len(laps) + 1}",
            Stage(purpose="load", load=soak.load, workload=0),
            lambda rows: Plan(max(left_s - rows[-1].time_s + rows[0].time_s, 0)),
        )
        await asyncio.sleep(0.3)  # The gauges follow the last answer by a step.
        await bench.sample()

    async def _begin(self, bench: Bench) -> None:
        run, capacity = bench.run, bench.run.server.capacity
        if not (run.server.launch_command or run.settings.allow_busy):
            await checks.idle(bench.fleet, run.server)
        concurrency = self.concurrency
        if not (concurrency or self.rate):
            if not (held := decoding_on_one(run.workloads[0].blended(), capacity)):
                raise InputError("This server's size is not known. Give --concurrency.")
            concurrency = math.ceil(_USUAL_FILL * held * capacity.engines)
        load = Load(rate=self.rate, concurrency=concurrency, duration_s=self.each_s)
        errors = tuple(map(ecc_errors, run.gpus))
        chosen = bool(self.concurrency or self.rate)
        soak = Soak(run=run, load=load, chosen=chosen, duration_s=self.duration_s, errors=errors)
        (self.folder / LAPS).touch()
        save_json(self.folder / SOAK, soak)


async def conduct_soak(session: Session, soaking: Soaking, interrupts: Interrupts) -> bool:
    """Begin, or go on with, the soak in a claimed folder. Returns whether it reached its length."""
    log = _Log(session, soaking)
    try:
        while log.wanted and not interrupts.seen.is_set():
            async with servers_of(session, soaking.folder / SERVER_LOG) as launched:
                while log.wanted and not interrupts.seen.is_set():
                    await log.lap(launched, interrupts)
                    if launched and log.laps[-1:] and log.laps[-1].outage:
                        break
    except InputError as error:
        if not log.begun:
            raise
        log.add_outage(error)  # It did not come back, or came back as another.
    return log.whole


class _Log:
    def __init__(self, session: Session, soaking: Soaking) -> None:
        self._session, self._soaking, self._folder = session, soaking, soaking.folder
        self.laps: list[Lap] = []
        self._resumed = False
        if (self._folder / SOAK).exists():
            soak, self.laps = read_soak(self._folder)
            self._check_unchanged(soak)
            self._keep()  # What a kill left of a lap.
            self._resumed = bool(self.laps)
        self._before = len(self.laps)

    @property
    def left_s(self) -> float:
        return self._soaking.duration_s - sum(lap.seconds for lap in self.laps if not lap.doubt)

    @property
    def whole(self) -> bool:
        """Laps run on until their last answer, so its length may come before enough of them."""
        return self.left_s <= 0 and sum(not lap.doubt for lap in self.laps) >= FEWEST_LAPS

    @property
    def begun(self) -> bool:
        return len(self.laps) > self._before

    @property
    def wanted(self) -> bool:
        unusable = [bool(lap.doubt) for lap in self.laps[self._before :]]
        tenth = self._soaking.duration_s / self._soaking.each_s / 10
        hopeless = sum(unusable[-_PATIENCE:]) == _PATIENCE or sum(unusable) > max(_PATIENCE, tenth)
        return not (self.whole or hopeless)

    def _path(self, lap: int) -> Path:
        return self._folder / f"lap-{lap + 1}"

    def _check_unchanged(self, soak: Soak) -> None:
        soaking, load = self._soaking, soak.load
        asked = (
            soaking.duration_s,
            soaking.each_s,
            soaking.rate,
            soaking.concurrency or load.concurrency,
        )
        if asked != (soak.duration_s, load.duration_s, load.rate, load.concurrency):
            raise InputError(
                f"{self._folder} was begun with another length or load. Go on with "
                f"`kvgauge soak --resume {self._folder}`, or choose another --out."
            )

    async def lap(self, launched: Sequence[Launched], interrupts: Interrupts) -> None:
        """A server at a URL that is down is given the stall timeout to come back."""
        path, began = self._path(len(self.laps)), monotonic()
        while not interrupts.seen.is_set():
            path.mkdir(exist_ok=True)
            try:
                await record(
                    replace(self._session, folder=path, resume=False), launched, interrupts
                )
                return
            except InputError as error:
                if (path / MANIFEST).exists() or not self.begun:
                    raise
                if launched:
                    self.add_outage(error)
                    return
                if monotonic() > began + self._session.settings.stall_timeout_s:
                    raise
            finally:
                self._keep()
            await asyncio.sleep(_RETRY_S)

    def add_outage(self, error: InputError) -> None:
        self._add(Lap(ended=now(), outage=True, doubt=str(error)))

    def _keep(self) -> None:
        """Reduce the latest lap, if it began."""
        path = self._path(len(self.laps))
        recording = load_run(path) if (path / MANIFEST).exists() else None
        if not (recording and recording.stages):
            shutil.rmtree(path, ignore_errors=True)
            return
        errors = [ecc_errors(gpu) for gpu in recording.run.gpus]
        self._add(lap_of(recording.stages[0], now(), errors))

    def _add(self, lap: Lap) -> None:
        lap = msgspec.structs.replace(lap, resumed=self._resumed)
        append_lap(self._folder, lap)
        self.laps.append(lap)
        self._resumed = False
        troubled = [i for i, each in enumerate(self.laps) if each.doubt or each.failed]
        if (previous := len(self.laps) - 2) > 0 and previous not in troubled[:_TROUBLED_KEPT]:
            shutil.rmtree(self._path(previous), ignore_errors=True)
        speed = f"{number(lap.tokens_per_s)} tokens a second." * bool(lap.tokens_per_s)
        say(f"Lap {len(self.laps)}: {lap.doubt or speed} {duration(self.left_s)} to go.")
