"""Distributions of token counts, each held as an exact table of probabilities."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from workloads.errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

MAX_TOKENS = 2_000_000
_FORMS = "write 128, 10..1600 or lognormal(median=500,sigma=0.8,max=4096)"
_Z_999 = 3.0902  # The 99.9th percentile of a standard normal.


@dataclass(frozen=True, eq=False)
class Lengths:
    """`probabilities[i]` is the chance of `low + i` tokens."""

    low: int
    probabilities: Floats

    @property
    def high(self) -> int:
        return self.low + len(self.probabilities) - 1

    @cached_property
    def _cumulative(self) -> Floats:
        return np.cumsum(self.probabilities)

    def expect(self, function: Callable[[Floats], Floats]) -> float:
        values = np.arange(self.low, self.high + 1, dtype=np.float64)
        return float(np.sum(function(values) * self.probabilities))

    def moment(self, power: int) -> float:
        return self.expect(lambda tokens: tokens**power)

    def quantile(self, shares: Floats) -> Ints:
        index = np.searchsorted(self._cumulative, shares, side="right")
        return np.minimum(self.low + index, self.high).astype(np.int64)

    def figures(self) -> dict[str, float]:
        p50, p99 = self.quantile(np.array([0.5, 0.99]) - 1e-9).tolist()
        mean = round(self.moment(1), 6)
        return {"mean": mean, "min": self.low, "p50": p50, "p99": p99, "max": self.high}

    def size_biased(self) -> "Lengths":
        """The lengths met at a random moment: long requests are around for longer."""
        weights = self.probabilities * np.arange(self.low, self.high + 1)
        return Lengths(self.low, weights / weights.sum())

    def plus(self, other: "Lengths") -> "Lengths":
        """The sum of independent draws from both."""
        size = len(self.probabilities) + len(other.probabilities) - 1
        padded = 1 << size.bit_length()
        product = np.fft.rfft(self.probabilities, padded) * np.fft.rfft(other.probabilities, padded)
        return Lengths(self.low + other.low, np.fft.irfft(product, padded)[:size].clip(0))


def counted(tokens: NDArray[np.integer]) -> Lengths:
    low = int(tokens.min())
    return Lengths(low, np.bincount(tokens - low) / len(tokens))


def mixture(parts: Sequence[Lengths], weights: Sequence[float]) -> Lengths:
    low = min(part.low for part in parts)
    probabilities = np.zeros(max(part.high for part in parts) - low + 1)
    for part, weight in zip(parts, weights, strict=True):
        probabilities[part.low - low : part.high - low + 1] += weight * part.probabilities
    return Lengths(low, probabilities)


@lru_cache(maxsize=256)
def parse_lengths(text: str) -> Lengths:
    compact = re.sub(r"\s*([(),=]|\.\.)\s*", r"\1", text.strip().lower())
    if match := re.fullmatch(r"([0-9][0-9_]{0,15})(?:\.\.([0-9][0-9_]{0,15}))?", compact):
        low, high = (int(part.replace("_", "")) for part in (match[1], match[2] or match[1]))
        _check_range(text, low, high)
        return Lengths(low, np.full(high - low + 1, 1 / (high - low + 1)))
    if match := re.fullmatch(r"log-?normal\((.*)\)", compact):
        return _lognormal(text, match[1])
    raise InputError(f"Cannot read the length {text!r}: {_FORMS}.")


def _check_range(text: str, low: float, high: float) -> None:
    if not 1 <= low <= high <= MAX_TOKENS:
        raise InputError(
            f"The length {text!r} is out of range: use 1 to {MAX_TOKENS:,} tokens, smallest first."
        )


def _lognormal(text: str, arguments: str) -> Lengths:
    """Rounded to whole tokens, and truncated (not clipped) to min..max."""
    from scipy.special import ndtr

    try:
        pairs = [argument.split("=") for argument in arguments.split(",")]
        named = {key: float(value) for key, value in pairs}
        repeated = len(named) < len(pairs)
        median, sigma = named.pop("median"), named.pop("sigma")
    except (ValueError, KeyError):
        raise InputError(f"Cannot read the length {text!r}: {_FORMS}.") from None
    if repeated or named.keys() - {"min", "max"} or not 0 < sigma <= 5:
        raise InputError(
            f"Cannot use {text!r}: lognormal takes median, sigma (above 0, at most 5), "
            "min and max, once each."
        )
    low = named.get("min", 1)
    high = named.get("max", min(median * math.exp(_Z_999 * sigma), MAX_TOKENS))
    _check_range(text, low, median)
    _check_range(text, median, high)
    edges = np.arange(round(low), round(high) + 2) - 0.5
    weights = np.diff(ndtr(np.log(edges / median) / sigma))
    return Lengths(round(low), weights / weights.sum())
