"""Synthetic prompts of an exact length, no two of which begin alike."""

import random
from collections.abc import Sequence
from itertools import accumulate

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

_HEAD_TOKENS = 8
_POOL_TOKENS = 16_384


class Prompts:
    """Joins `pieces`, one token each, into prompts.

    A prompt is a fresh random head and a slice of a ready-made pool, so a long one costs a copy.
    vLLM chains its block hashes, so the head alone keeps a prompt out of the prefix cache. The
    generator is never seeded: a rerun must not send the same tokens.
    """

    def __init__(self, pieces: Sequence[bytes], longest: int) -> None:
        self._pieces = pieces
        self._random = random.Random()
        pool = self._random.choices(pieces, k=_POOL_TOKENS + longest)
        self._pool = b"".join(pool)
        self._offsets = [0, *accumulate(map(len, pool))]

    def make(self, tokens: int) -> bytes:
        head = self._random.choices(self._pieces, k=min(tokens, _HEAD_TOKENS))
        start = self._random.randrange(_POOL_TOKENS)
        end = start + tokens - len(head)
        return b"".join(head) + self._pool[self._offsets[start] : self._offsets[end]]
