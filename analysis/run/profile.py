"""A profile: how long one engine takes over a step, and how well that is known."""

from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from analysis.run.manifest import check_version
from analysis.run.schema import Gpu, Server
from workloads.errors import InputError

PROFILE = "profile.json"
PROFILE_VERSION = 1
MAX_ENGINES = 4096
_MAX_BYTES = 16 << 20


class StepCost(Struct, frozen=True, kw_only=True):
    """The time of a step is the sum of four parts, less what of them overlaps.

    The part for the step's tokens runs straight between the points (`tokens`, `seconds`), and on
    past the last. `tokens` rises from 1. A request that has c tokens cached and computes k more
    adds c + k to the context and, if k > 1, k·(c + k/2) to the pairs.
    """

    tokens: tuple[float, ...]
    seconds: tuple[float, ...]
    per_sequence_s: float = 0.0
    per_context_s: float = 0.0
    per_pair_s: float = 0.0
    # 0 if reading the context and computing take turns; 1 if the slower hides the faster.
    overlap: float = 0.0


class Step(NamedTuple):
    """What one step holds."""

    tokens: float
    sequences: float
    context: float
    pairs: float


class Timing(Struct, frozen=True):
    """How long some steps took together, as a client saw it."""

    # Timings of one level were taken on the same running requests.
    level: int
    seconds: float
    steps: tuple[Step, ...]
    # If not 0, the time is from sending a prompt of this length, and so includes the front end.
    prompt_tokens: int = 0


class FrontEnd(Struct, frozen=True):
    """What the API server and the network add to the time of a token."""

    fixed_s: float = 0.0
    per_prompt_token_s: float = 0.0
    # For each request that is running, since a step's tokens are passed on together.
    per_stream_s: float = 0.0


class Profile(Struct, frozen=True, kw_only=True):
    profile_version: int = PROFILE_VERSION
    cost: StepCost
    # The half-width of a 95% interval for a step's time, as a share of it.
    error: float
    front_end: FrontEnd = FrontEnd()
    # The most of each that a timed step held. None if the cost was estimated, not measured.
    covered: Step | None = None
    # The longest prompt that it was asked to time.
    context_tokens: int = 0
    server: Server
    gpus: tuple[Gpu, ...] = ()
    created: str = ""
    server_time_s: float = 0.0
    timings: tuple[Timing, ...] = ()


def read_profile(path: Path) -> Profile:
    """From its file, or from the folder of a run that has one."""
    path = path / PROFILE if path.is_dir() else path
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        check_version(path, text, "profile_version", PROFILE_VERSION)
        profile = msgspec.json.decode(text, type=Profile)
        _check(profile)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --profile.") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not a usable profile ({error}). Make one with `kvgauge calibrate`."
        ) from None
    return profile


def _check(profile: Profile) -> None:
    cost, capacity = profile.cost, profile.server.capacity
    knots, rates = cost.tokens, (cost.per_sequence_s, cost.per_context_s, cost.per_pair_s)
    limits = (capacity.kv_tokens, capacity.max_num_seqs, capacity.token_budget)
    sound = {
        "cost.tokens": len(knots) > 1 and knots[0] == 1 and list(knots) == sorted(set(knots)),
        "cost.seconds": len(cost.seconds) == len(knots)
        and list(cost.seconds) == sorted(cost.seconds)
        and min(cost.seconds, default=0) > 0,
        "cost": min(rates) >= 0 and 0 <= cost.overlap <= 1,
        "error": 0 <= profile.error < 1,
        "front_end": min(msgspec.structs.astuple(profile.front_end)) >= 0,
        "covered": not profile.covered or min(profile.covered) >= 0,
        "server.capacity": all(each is None or 0 < each < 1 << 31 for each in limits)
        and 0 < capacity.block_size <= 65_536
        and 0 < capacity.engines <= MAX_ENGINES
        and 0 <= capacity.watermark < 1,
    }
    if wrong := [name for name, is_sound in sound.items() if not is_sound]:
        raise ValueError(f"{wrong[0]} is out of range")
