"""Fit the cost of a step to timings of known steps. docs/method.md gives the method."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import least_squares, minimize

from analysis.run.profile import FrontEnd, Step, StepCost, Timing
from analysis.theory.correction import Surface
from analysis.theory.simulation import as_records, step_times_s
from workloads.lengths import Floats, Ints

# The ends of a timing are good to about this. The noise of a step is found from the timings.
_JITTER_S, _FIRST_NOISE = 4e-4, 0.01
# The slope from one knot to the next is expected to change by about this share of the mean slope.
_BEND = 0.5
# A jump in the curve is expected to be about this share of the step, or less.
_JUMP = 0.05
# The ranges of the correction's amplitude and of a step's noise, as shares.
_AMPLITUDES, _NOISES = (0.005, 1.0), (0.002, 1.0)
# A timing this many standard deviations from what the others predict holds a stall.
_OUTLIER = 4.0
# A gap this many times as long as a timing's longest step is a stall.
_SLOW_STEP = 1.4
_PASSES = 3
# A part is expected to cost about a step at the most that was timed, or at these if more.
_SMALLEST_UNITS = Step(tokens=1, sequences=64, context=10_000, pairs=1e5)
# What no calibration sees: an engine's drift, and a front end that is busier than it was.
_LEAST_ERROR = 0.015


@dataclass(frozen=True)
class Fit:
    cost: StepCost
    front_end: FrontEnd
    covered: Step
    # The half-width of a 95% interval for a step's time, as a share, from the timings alone.
    error: float


def fit(timings: Sequence[Timing], jumps: Sequence[int]) -> Fit:
    """The curve over tokens may jump after each size in `jumps`.

    The parts of the cost and its correction are fitted together, by generalised least squares.
    """
    parts = _Parts(timings, jumps)
    first_s = np.hypot(_JITTER_S, _FIRST_NOISE * parts.seconds)
    solved = parts.solve(parts.start, lambda errors_s: errors_s / first_s, robust_past=1)
    cost, _ = parts.unpack(solved)
    surface = Surface.over(cost, parts.steps, parts.summing)
    steps_s = step_times_s(cost, parts.steps)
    scatter = _Scatter(surface, np.sqrt(parts.summed(steps_s**2)), _stalled_s(timings, steps_s))
    for _ in range(_PASSES):
        scatter.learn(parts.errors_s(solved))
        whitening = np.linalg.inv(np.linalg.cholesky(scatter.covariance))
        solved = parts.solve(solved, whitening.dot, robust_past=_OUTLIER)
    (cost, front_end), errors_s = parts.unpack(solved), parts.errors_s(solved)
    precision = np.asarray(np.linalg.inv(scatter.covariance), float)
    pulls = scatter.amplitude**2 * precision @ errors_s
    # The fit sets stalls aside, but they take time all the same, so each step gets its share.
    stalls_s = (errors_s - scatter.smooth @ pulls)[scatter.outliers]
    stall_s = max(float(stalls_s.sum()) / len(parts.steps), 0)
    cost = replace(
        cost,
        seconds=tuple(seconds + stall_s for seconds in cost.seconds),
        correction=surface.correction(pulls),
    )
    sound_levels = np.where(scatter.outliers, 0, [timing.level for timing in timings])
    held_out = _held_out_error(precision, errors_s, parts.seconds, sound_levels)
    # So few stalls are seen that their number is uncertain.
    stalls = float(np.linalg.norm(stalls_s) / parts.seconds.sum())
    # The fit has so many unknowns that a few dozen timings agree with it whatever the truth is.
    error = math.hypot(_LEAST_ERROR, 2 * held_out, 2 * stalls, 1.2 / len(timings))
    return Fit(cost, front_end, parts.covered, min(error, 0.99))


def _stalled_s(timings: Sequence[Timing], steps_s: Floats) -> tuple[Floats, Floats]:
    """The least and the most that stalls added to each timing. One shows as a single long gap."""
    counts = np.array([len(timing.steps) for timing in timings])
    gaps_s, starts = (
        np.array([timing.longest_gap_s for timing in timings]),
        counts.cumsum() - counts,
    )
    least_s = gaps_s - _SLOW_STEP * np.maximum.reduceat(steps_s, starts)
    # It holds two at most. That both fell on its shortest steps is less likely than slow steps.
    on_shortest_s = (gaps_s - np.minimum.reduceat(steps_s, starts)).clip(0)
    on_longest_s = (gaps_s - np.maximum.reduceat(steps_s, starts)).clip(0)
    most_s = 1.1 * (on_shortest_s + on_longest_s)
    return least_s.clip(0), np.where(gaps_s > 0, most_s, np.inf)


def _held_out_error(precision: Floats, errors_s: Floats, seconds: Floats, levels: Ints) -> float:
    """The typical error in a level's time when it is predicted from the other levels.

    Level 0 is always kept, since it alone has every size of step.
    """
    pulls, shares = precision @ errors_s, []
    for level in set(levels.tolist()) - {0}:
        own = levels == level
        missed_s = np.linalg.solve(precision[own][:, own], pulls[own])
        shares.append(missed_s.sum() / seconds[own].sum())
    return float(np.sqrt(np.mean(np.square(shares if shares else errors_s / seconds))))


class _Parts:
    """The parts of a StepCost and a FrontEnd as a vector of unknowns, each about 1 or less."""

    # The unknowns before the curve's rises, and how weakly each is pulled towards 0. That pull
    # settles only what the timings leave open.
    _PULLS = np.array([1, 0.1, 0.1, 0.1, 1, 0.1, 0.1, 0])

    def __init__(self, timings: Sequence[Timing], jumps: Sequence[int]) -> None:
        self.steps = as_records([step for timing in timings for step in timing.steps])
        self.covered = Step(*(float(self.steps[name].max()) for name in Step._fields))
        self.seconds = np.array([timing.seconds for timing in timings])
        counts = np.array([len(timing.steps) for timing in timings])
        owners = np.repeat(np.arange(len(timings)), counts)
        self.summing = sparse.csr_array((np.ones(len(owners)), (owners, np.arange(len(owners)))))
        self._prompts = np.array([timing.prompt_tokens for timing in timings])
        self._knots = _knots_up_to(self.covered.tokens, jumps)
        self._jumps = np.isin(self._knots[:-1], jumps) & (np.diff(self._knots) == 1)
        self._least_s = float(np.min(self.seconds / counts))
        slope_s = self.seconds.sum() / self.steps["tokens"].sum()
        jumps_s = _JUMP * (self._least_s + slope_s * self._knots[:-1])
        self._rises_s = np.where(self._jumps, jumps_s, slope_s * np.diff(self._knots))
        self.start = np.array([0.1] * 7 + [0.9] + [0.5] * len(self._rises_s))

    def summed(self, by_step: Floats) -> Floats:
        return np.asarray(self.summing @ by_step)

    def unpack(self, unknowns: Floats) -> tuple[StepCost, FrontEnd]:
        sequence, context, pair, mixed, overlap, fixed, prompt, first, *rises = unknowns.tolist()
        least_s, most = self._least_s, Step(*np.maximum(self.covered, _SMALLEST_UNITS).tolist())
        cost = StepCost(
            tokens=tuple(self._knots.tolist()),
            seconds=tuple(np.cumsum([first * least_s, *(rises * self._rises_s)]).tolist()),
            per_sequence_s=sequence * least_s / most.sequences,
            per_context_s=context * least_s / most.context,
            per_pair_s=pair * least_s / most.pairs,
            per_mixed_context_s=mixed * least_s / most.context,
            overlap=overlap,
        )
        return cost, FrontEnd(fixed * 1e-2, prompt * 1e-6)

    def errors_s(self, unknowns: Floats) -> Floats:
        """How much longer each timing took than these parts add up to."""
        (cost, front), prompts = self.unpack(unknowns), self._prompts
        front_s = np.where(prompts > 0, front.fixed_s + prompts * front.per_prompt_token_s, 0)
        return np.asarray(self.seconds - self.summed(step_times_s(cost, self.steps)) - front_s)

    def solve(
        self, start: Floats, standardised: Callable[[Floats], Floats], robust_past: float
    ) -> Floats:
        """Every part is at least 0, and the curve bends gently between its jumps."""

        def misfit(unknowns: Floats) -> Floats:
            named, rises = np.split(unknowns, [len(self._PULLS)])
            priors = named * self._PULLS, np.diff(rises[~self._jumps]) / _BEND, rises[self._jumps]
            return np.concatenate([standardised(self.errors_s(unknowns)), *priors])

        lowest, highest = np.zeros(len(start)), np.full(len(start), np.inf)
        highest[4], lowest[7] = 1, 1e-3  # The overlap, and the time of one token.
        return least_squares(
            misfit, start, bounds=(lowest, highest), loss="soft_l1", f_scale=robust_past, ftol=1e-4
        ).x


def _knots_up_to(tokens: float, jumps: Sequence[int]) -> Floats:
    """None is so near the last as to leave its slope to chance."""
    inner = {n for power in range(3, 24) for n in (2**power, 3 * 2 ** (power - 1))}
    inner |= {n + past for n in jumps for past in (0, 1)} | {160, 224}
    return np.array([1, *sorted(n for n in inner if n < tokens / 1.1), max(tokens, 2)], dtype=float)


class _Scatter:
    """How timings differ from the sum of the parts: smoothly, by noise, and by rare stalls."""

    def __init__(self, surface: Surface, sizes_s: Floats, stalled_s: tuple[Floats, Floats]) -> None:
        """`sizes_s` is each timing's standard deviation if a step's were as large as the step."""
        self.smooth, self._sizes_s = surface.timing_covariance, sizes_s
        self._least_stalled_s, self._most_stalled_s = stalled_s
        self.amplitude, self._noise = 0.1, 2 * _FIRST_NOISE
        # The factor on each timing's variance that keeps an outlier from pulling on the fit.
        self._discount = np.ones(len(sizes_s))

    @property
    def outliers(self) -> NDArray[np.bool_]:
        return self._discount > 1

    @property
    def covariance(self) -> Floats:
        return self.amplitude**2 * self.smooth + np.diag(self._variances * self._discount)

    @property
    def _variances(self) -> Floats:
        return _JITTER_S**2 + (self._noise * self._sizes_s) ** 2

    def learn(self, errors_s: Floats) -> None:
        """Find the outliers, and then the likeliest amplitude and noise."""
        for _ in range(_PASSES):
            precision = np.linalg.inv(self.covariance)
            own = np.diag(precision)
            expected = 1 / own - self._variances * (self._discount - 1)
            excess_s = precision @ errors_s / own
            allowed = np.where(self._least_stalled_s > 0, 1, _OUTLIER)
            surprise = excess_s**2 / expected / allowed**2
            # If every step was slow, that is how such steps are.
            slow = np.maximum(excess_s, errors_s) > self._most_stalled_s
            self._discount = np.where(slow, 1, surprise.clip(1) ** 2)

        def unlikeliness(logs: Floats) -> float:
            self.amplitude, self._noise = np.exp(logs)
            factor = cho_factor(self.covariance)
            return float(
                errors_s @ cho_solve(factor, errors_s) + 2 * np.log(factor[0].diagonal()).sum()
            )

        start, bounds = np.log([self.amplitude, self._noise]), np.log([_AMPLITUDES, _NOISES])
        best = minimize(unlikeliness, start, bounds=bounds.tolist(), options={"maxiter": 8})
        self.amplitude, self._noise = np.exp(best.x)
