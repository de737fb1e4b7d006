"""What passes between kvgauge and its load worker."""

from dataclasses import dataclass, field
from typing import NamedTuple

from analysis.run.schema import ClientRow, Load, RequestRow, Settings
from workloads.draws import Draw
from workloads.traffic import Supply

UPDATE_EVERY_S = 0.1


@dataclass(frozen=True)
class Target:
    """Where requests go, and what they are made of: token ids, or for chat one-token words."""

    urls: tuple[str, ...]
    model: str
    settings: Settings
    pieces: tuple[str, ...]
    template_tokens: int = 0
    api_key: str = field(default="", repr=False)


class Shard(NamedTuple):
    """Every worker draws all of a job's requests, and sends each `of`-th, from its `place` on."""

    place: int
    of: int

    def share(self, total: int) -> int:
        return len(range(self.place, total, self.of))


_WHOLE = Shard(0, 1)


@dataclass(frozen=True)
class Job:
    target: Target
    load: Load
    supply: Supply
    # Sent at once, in this order, ahead of the load.
    cohort: list[Draw]
    seed: tuple[int, ...]
    # The monotonic time that is 0 in the run folder.
    origin: float
    # Decides the prompts' tokens. Jobs with one salt have the same shared prefixes.
    salt: int
    # Sends everything to the first engine of the first replica.
    pinned: bool = False
    shard: Shard = _WHOLE

    @property
    def most_workers(self) -> int:
        """Each must have something to send. A probe, whose order matters, is not shared."""
        load = self.load
        if not self.supply.phases:
            return 1
        return min(each or 1 << 30 for each in (load.requests, load.concurrency, load.backlog))


@dataclass(frozen=True)
class Update:
    """The worker's state, and the requests that ended since its last update."""

    client: ClientRow
    requests: list[RequestRow]
    chunk_times: bytes
    # Set when the fault is this machine's, such as running out of sockets.
    fault: str
    # How long requests have been outstanding with no output on any of them.
    silence_s: float


@dataclass(frozen=True)
class Start:
    """In the run folder's time. None is as soon as it can."""

    at_s: float | None


# The worker also cancels when kvgauge dies.
Order = Start | bytes
FINISH = b"f"  # Send no more, and let what is outstanding end.
CANCEL = b"c"
