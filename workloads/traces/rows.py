"""A trace's requests as arrays, in time order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from workloads.draws import Draw
from workloads.lengths import Floats, Ints

_REUSE_ROWS = 50_000


@dataclass(frozen=True)
class Hashes:
    """Row i's blocks are `names[starts[i]:starts[i] + counts[i]]`, of `tokens` each."""

    tokens: int
    names: Ints
    starts: Ints
    counts: Ints


@dataclass(frozen=True)
class Rows:
    prompts: NDArray[np.int32]
    outputs: NDArray[np.int32]
    times_s: Floats | None = None
    hashes: Hashes | None = None

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, which: slice | Ints | NDArray[np.bool_]) -> "Rows":
        hashes = self.hashes and replace(
            self.hashes, starts=self.hashes.starts[which], counts=self.hashes.counts[which]
        )
        times_s = None if self.times_s is None else self.times_s[which]
        return Rows(self.prompts[which], self.outputs[which], times_s, hashes)

    @property
    def longest(self) -> int:
        return int((self.prompts + self.outputs).max())

    def draws(self) -> Iterator[Draw]:
        """Round and round, with no prefix carried from one lap into the next."""
        for lap in count():
            for row in range(len(self)):
                prompt, shared = int(self.prompts[row]), []
                if hashes := self.hashes:
                    start, size = hashes.starts[row], hashes.tokens
                    names = hashes.names[start : start + hashes.counts[row]].tolist()
                    shared = [
                        (hash((lap, name)), min(size, prompt - before))
                        for name, before in zip(names, range(0, prompt, size), strict=False)
                    ]
                yield Draw(prompt, int(self.outputs[row]), tuple(shared))

    def sample(self, most: int) -> tuple[Ints, Ints]:
        """Every pair of lengths, or `most` of them, evenly spaced by output and then prompt."""
        keys = np.sort(self.outputs.astype(np.int64) << 32 | self.prompts)
        if len(keys) > most:
            keys = keys[((np.arange(most) + 0.5) * len(keys) / most).astype(np.int64)]
        return keys & 0xFFFF_FFFF, keys >> 32

    def reuse(self) -> tuple[float, ...]:
        """The mean tokens that a prompt has in common with the 1, 2, 4, … before it."""
        rows = self[:_REUSE_ROWS]
        if not (hashes := rows.hashes) or not hashes.counts.any():
            return ()
        row = np.repeat(np.arange(len(rows)), hashes.counts)
        first = (np.cumsum(hashes.counts) - hashes.counts)[row]
        place = np.arange(len(row)) - first
        # A block is the same only after the same blocks, so sum scrambled names along each row.
        mixed = (hashes.names[hashes.starts[row] + place] * 1_000_003 + place).astype(np.uint64)
        for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
            mixed = (mixed + np.uint64(1)) * np.uint64(factor)
            mixed ^= mixed >> np.uint64(31)
        sums = np.cumsum(mixed)
        paths = sums - (sums - mixed)[first]
        order = np.argsort(paths, kind="stable")
        again = paths[order][1:] == paths[order][:-1]
        tokens = (rows.prompts[row] - place * hashes.tokens).clip(0, hashes.tokens)
        powers = np.ceil(np.log2(np.diff(row[order])[again])).astype(np.int64)
        totals = np.bincount(powers, tokens[order][1:][again]).cumsum()
        return tuple((totals / len(rows)).round(2).tolist())
