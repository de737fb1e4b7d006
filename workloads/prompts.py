"""Synthetic prompts of an exact length, which share only what they are meant to."""

import random
from collections.abc import Sequence
from itertools import accumulate

from workloads.draws import Segment

# Each is a single token, after a space, in common vocabularies.
WORDS = tuple(
    """time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work government
    number night point home water room mother area money story fact month lot right study book eye
    job word business issue side kind head house service friend father power hour game line end
    member law car city community name president team minute idea body information back parent
    face level office door health person art war history party result change morning reason
    research girl moment air teacher force education foot boy age policy music market sense nation
    plan college interest death experience effect class control care field development role effort
    rate heart drug show leader light voice wife police mind price report decision son
    view""".split()  # noqa: SIM905
)

_POOL_BITS = 14
_HEAD_SLICES, _HEAD_TOKENS = 3, 3


class Prompts:
    """Joins `pieces`, one token each, into prompts.

    A stretch of a prompt is a few short slices of a ready-made pool and then a long one, all chosen
    by its name, so it costs a copy. vLLM chains its block hashes, so differing heads are enough to
    keep prompts apart. `salt` decides the pool, and must be new for a rerun to miss the cache.
    """

    def __init__(self, pieces: Sequence[bytes], longest: int, salt: int) -> None:
        pool = random.Random(salt).choices(pieces, k=(1 << _POOL_BITS) + longest)
        self._pool = b"".join(pool)
        self._offsets = [0, *accumulate(map(len, pool))]
        self._salt, self._random = salt, random.Random()

    def make(self, tokens: int, shared: Sequence[Segment] = ()) -> bytes:
        parts = []
        for name, length in (*shared, (self._random.getrandbits(60), tokens)):
            left = min(length, tokens)
            tokens -= left
            bits = hash((self._salt, name))
            for most in (*[_HEAD_TOKENS] * _HEAD_SLICES, left):
                bits, start = divmod(bits, 1 << _POOL_BITS)
                end = start + min(most, left)
                parts.append(self._pool[self._offsets[start] : self._offsets[end]])
                left -= end - start
        return b"".join(parts)


class Sent:
    """Remembers what prompts began with, as a cache that never forgets would."""

    def __init__(self) -> None:
        self._longest: dict[int, int] = {}

    def add(self, shared: Sequence[Segment]) -> int:
        """Returns how many of the leading tokens had been sent before."""
        path = repeated = 0
        for name, length in shared:
            before = self._longest.get(key := hash((path, name)), 0)
            self._longest[key] = max(before, length)
            repeated += min(before, length)
            path = hash((key, length))
        return repeated
