"""Reasons to distrust a stage. Each says what was seen, and what to do about it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from analysis.measure.latency import Latency
from analysis.run.reader import StageData

Kind = Literal[
    "interrupted",
    "server_died",
    "failing",
    "stalled",
    "client_failed",
    "uncalibrated",
    "failures",
    "late_client",
    "length_mismatch",
    "cache_hits",
    "foreign_traffic",
    "partial_metrics",
    "restart",
    "not_saturated",
    "short_window",
    "no_prediction",
    "beyond_profile",
    "other_setup",
    "rough_profile",
    "too_close",
    "contradicted",
    "speed_moved",
    "unclear_trend",
    "no_metrics",
    "scrape_gaps",
    "no_gpu",
    "gpu_gaps",
    "slow_engine",
    "rows_left_out",
    "not_evicted",
]

# These leave the theory without a verdict, and cast no doubt on a measured rate.
OF_THEORY: tuple[Kind, ...] = ("no_prediction", "contradicted", "too_close")

_MAX_FAILED_SHARE = 0.01
_MAX_TOKEN_ERROR = 0.02
_LATE_S = 0.01
_ABORT_S = 2
_COUNTERS = ["output_tokens", "prompt_tokens", "cache_queries", "cache_hits"]

_ENDINGS: dict[Kind, str] = {
    "interrupted": "The run was stopped before it finished. What was measured is kept.",
    "server_died": "The server died or stopped answering in mid-run ({}). If its log shows a "
    "crash, restart it. If not, its API server was overloaded: give it more cores, or lower the "
    "load.",
    "failing": "Requests kept failing ({}), so the run was stopped. Mend that and run again.",
    "stalled": "The server sent nothing for {}, so the run was stopped. Check that it is not "
    "hung, or raise --stall-timeout.",
    "client_failed": "The load generator could not go on: {}.",
    "uncalibrated": "The server could not be calibrated: {}.",
}


@dataclass(frozen=True)
class Doubt:
    """A fatal doubt makes the result inconclusive; any other only says what is missing."""

    kind: Kind
    message: str
    fatal: bool = True


def stage_doubts(data: StageData, latency: Latency) -> list[Doubt]:
    doubts = [*_failures(data), *_lengths(data), *_late_client(data, latency), *_server(data)]
    doubts += _gpu_gaps(data)
    if (ending := data.stage.ending) == "done":
        return doubts
    # The cause says it all; failures and odd counters merely follow from it.
    kind = ending or "interrupted"
    return [Doubt(kind, _ENDINGS[kind].format(data.stage.detail))]


def _failures(data: StageData) -> Iterator[Doubt]:
    errors = data.requests.error[data.requests.status == "failed"]
    if len(errors):
        yield Doubt(
            "failures",
            f"{len(errors):,} of {len(data.requests):,} requests failed, most often with: "
            f"{errors.mode().iloc[0]}. Mend that, or lower the load.",
            fatal=len(errors) > _MAX_FAILED_SHARE * len(data.requests),
        )


def _lengths(data: StageData) -> Iterator[Doubt]:
    ok = data.requests[data.requests.status == "ok"]
    causes = {
        "prompt": "Something rewrites prompts; token ids (--endpoint completions) avoid that.",
        "output": "The server ignores ignore_eos or cuts output short; check its --max-model-len.",
    }
    for part, cause in causes.items():
        planned, counted = ok[f"planned_{part}_tokens"], ok[f"{part}_tokens"]
        if part == "output" and data.run.is_natural(data.stage):
            planned = planned.clip(upper=counted)
        if wrong := int((planned != counted).sum()):
            yield Doubt(
                "length_mismatch",
                f"{wrong:,} of {len(ok):,} requests had the wrong {part} length: "
                f"{counted.mean():,.1f} tokens on average for a planned {planned.mean():,.1f}. "
                + cause,
                fatal=bool((planned - counted).abs().sum() > 0.005 * planned.sum()),
            )


def _late_client(data: StageData, latency: Latency) -> Iterator[Doubt]:
    """Delay matters when it is both noticeable and a real part of the latency reported."""
    allowed_s = max(_LATE_S, 0.1 * (latency.ttft_s.p99 or 0))
    # Closing thousands of connections takes seconds, but by then the measurement is over.
    client = data.client[(data.client.sent > 0) & ~(data.client.time_s > data.cut_off_s)]
    duration_s = client.time_s.max() - client.time_s.min()
    stalled_s = client.lag_s[client.lag_s > allowed_s].sum()
    cure = "Give kvgauge a core of its own, add --workers, or lower the load."
    if (late_s := latency.lateness_s.p99 or 0) > allowed_s:
        yield Doubt(
            "late_client",
            f"The load generator sent late, by {late_s * 1e3:,.0f} ms at p99; the latencies "
            f"include that. {cure}",
        )
    elif stalled_s > max(0.02 * duration_s, 0.05):
        yield Doubt("late_client", f"The load generator stalled for {stalled_s:.2f} s. {cure}")
    elif duration_s > 1 and client.cpu_s.max() - client.cpu_s.min() > 0.95 * duration_s:
        yield Doubt(
            "late_client", f"The load generator used a whole core, and set the pace. {cure}"
        )


def _gpu_gaps(data: StageData) -> Iterator[Doubt]:
    blank = data.gpu.drop(columns=["stage", "time_s", "uuid"]).isna().all(axis=1)
    if blank.any():
        yield Doubt(
            "gpu_gaps",
            f"{blank.sum():,} of {len(blank):,} readings of the GPUs failed "
            f"({', '.join(data.gpu.uuid[blank].unique())}). Check `nvidia-smi` and `dmesg`.",
            fatal=False,
        )


def _server(data: StageData) -> Iterator[Doubt]:
    if missed := int(data.server.engine.isna().sum()):
        message = f"{missed:,} scrapes of /metrics failed, leaving gaps in the queue and KV series."
        yield Doubt("scrape_gaps", message, fatal=False)
    counters = data.scrapes.groupby("engine")[_COUNTERS]
    if (counters.diff() < 0).any(axis=None):
        yield Doubt(
            "restart",
            "The server's counters went backwards: it restarted, or the URL is a balancer over "
            "several servers. Run again, against one server.",
        )
    elif data.scrapes.time_s.nunique() > 1:
        yield from _accounts(data, (counters.last() - counters.first()).sum(min_count=1))


def _running_on_s(data: StageData) -> float:
    """How long a request that we cut off may go on generating.

    An API server with thousands of connections to close aborts their requests late, and it
    answers the next scrape just as late.
    """
    since_s = data.scrapes.time_s - data.cut_off_s
    return max([_ABORT_S, *since_s[since_s > 0].head(1)])


def _accounts(data: StageData, served: "pd.Series[float]") -> Iterator[Doubt]:
    """Compare what the server says it did with what we asked of it."""
    requests, client = data.requests, data.client
    sent_prompt = requests.prompt_tokens.fillna(requests.planned_prompt_tokens).sum()
    received = client.output_tokens.max()
    slack = _MAX_TOKEN_ERROR * received
    if (requests.status != "ok").any():
        slack += _running_on_s(data) * received / max(client.time_s.max() - client.time_s.min(), 1)
    extra = max(served.output_tokens - received - slack, 0) if received else 0
    if extra > 0 or served.prompt_tokens > sent_prompt * (1 + _MAX_TOKEN_ERROR):
        yield Doubt(
            "foreign_traffic",
            f"The server did work that was not ours: it generated {served.output_tokens:,.0f} "
            f"tokens and we received {received:,.0f}. Take it out of service and run again.",
        )
    whole = data.scrapes.time_s.min() < client.time_s.min()
    whole &= data.scrapes.time_s.max() > client.time_s.max()
    # A prefill engine counts only each answer's first token.
    whole &= data.capacity.departure != "disaggregated"
    if whole and served.output_tokens < 0.9 * received:
        yield Doubt(
            "partial_metrics",
            f"/metrics counted {served.output_tokens:,.0f} of the {received:,.0f} tokens that we "
            "received, so it describes only part of what serves this URL. Aim at one server.",
        )
    # Older releases count it when a preempted request asks for, and finds, its own blocks.
    asked_again = max(0, served.cache_queries - served.prompt_tokens)
    planned_hits = data.run.template_tokens * len(requests) + asked_again
    # Of two prompts that begin alike, either may reach the engine first.
    planned_hits += requests.repeated_tokens.sum()
    if data.stage.purpose in ("resident", "return"):
        return
    if served.cache_hits - planned_hits > _MAX_TOKEN_ERROR * sent_prompt:
        yield Doubt(
            "cache_hits",
            f"{served.cache_hits:,.0f} of {sent_prompt:,.0f} prompt tokens came from the prefix "
            "cache, more than the prompts share. Look for other traffic or a proxy that adds a "
            "system prompt, or serve with --no-enable-prefix-caching.",
        )
