"""Long prefixes that are sent, pushed out of the GPU's cache, and then returned to."""

from dataclasses import dataclass
from typing import Self

from workloads import tables
from workloads.draws import Draw
from workloads.errors import InputError
from workloads.lengths import MAX_TOKENS
from workloads.model import Drawn, Mix, Workload
from workloads.presets import RESTORE
from workloads.traffic import Room, Traffic

_USUAL_PREFIX, _USUAL_PREFIXES = 16_384, 16
_QUESTION, _ANSWER = 32, 4
# The prefixes must be in the cache together, with room to spare.
_MOST_OF_CACHE = 0.8


@dataclass(frozen=True)
class Restore:
    """0 is as much as suits the server."""

    prefix: int
    prefixes: int
    name: str = RESTORE

    @classmethod
    def from_settings(cls, settings: tables.Table) -> Self:
        tables.allow(settings, "prefix", "prefixes")
        return cls(
            tables.whole(settings, "prefix", 0, MAX_TOKENS),
            tables.whole(settings, "prefixes", 0, 10_000),
        )

    def sketch(self) -> Self:
        return self

    def fit(self, room: Room) -> Traffic:
        budget = int(_MOST_OF_CACHE * (room.kv_tokens or 1 << 40))
        extra = _QUESTION + _ANSWER
        longest = min(room.tokens, budget // (self.prefixes or 4)) - extra
        prefix = self.prefix or max(min(_USUAL_PREFIX, longest), 1)
        prefixes = self.prefixes or max(min(_USUAL_PREFIXES, budget // (prefix + extra)), 1)
        if prefixes * (prefix + extra) > budget:
            raise InputError(
                f"{prefixes} prefixes of {prefix:,} tokens would push each other out of a cache of "
                f"{room.kv_tokens:,}. Keep them under {budget:,} tokens in all."
            )
        each = Drawn(str(_QUESTION), str(_ANSWER), prefix=prefix, prefixes=prefixes)
        return Traffic(Workload(self.name, (Mix((each,)),)))


def visits(workload: Workload) -> list[Draw]:
    """A new question on each prefix."""
    each = workload.phases[0].classes[0]
    assert isinstance(each, Drawn)
    segments = [(name, each.prefix) for name in range(each.prefixes)]
    return [Draw(each.prefix + _QUESTION, _ANSWER, (segment,)) for segment in segments]


def flood(workload: Workload, kv_tokens: int) -> list[Draw]:
    """Enough unrelated prompts to replace every block of the cache."""
    prompt = visits(workload)[0].prompt
    return [Draw(prompt, 1)] * (int(1.1 * kv_tokens / prompt) + 1)
