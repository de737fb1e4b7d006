"""What passes between kvgauge and its load worker."""

from dataclasses import dataclass, field

from analysis.run.schema import ClientRow, Load, RequestRow, Settings
from workloads.draws import Draw
from workloads.traffic import Supply


@dataclass(frozen=True)
class Target:
    """Where requests go, and what they are made of: token ids, or for chat one-token words."""

    urls: tuple[str, ...]
    model: str
    settings: Settings
    pieces: tuple[str, ...]
    template_tokens: int = 0
    api_key: str = field(default="", repr=False)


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


# Orders to the worker, one byte each. It also cancels when kvgauge dies.
FINISH = b"f"  # Send no more, and let what is outstanding end.
CANCEL = b"c"
