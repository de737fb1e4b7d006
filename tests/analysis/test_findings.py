import pytest

from analysis.findings import analyse
from analysis.measure.latency import latency
from analysis.measure.validity import stage_doubts
from analysis.report.headline import headline
from analysis.run.reader import load_run
from analysis.run.schema import Capacity, ClientRow, RequestRow, ServerRow
from tests.analysis.synthetic import MU, STEP_S, new_run, saturated, swept


def found(writer):
    return analyse(load_run(writer.folder))


@pytest.mark.parametrize(("predicted", "verdict"), [(21.9, "pass"), (22.1, "fail"), (17.9, "fail")])
def test_the_verdict_follows_the_tolerance(tmp_path, predicted, verdict):
    findings = found(saturated(new_run(tmp_path), predicted))
    assert findings.rows[0].mu_measured == pytest.approx(MU)
    assert findings.verdict == verdict


@pytest.mark.parametrize(
    ("rate", "growth", "verdict"),
    [(10, 0, "pass"), (40, 20, "pass"), (10, 3, "fail"), (40, 0, "fail"), (40, 10, "fail")],
)
def test_a_sweep_passes_only_if_the_queue_grows_by_the_excess(tmp_path, rate, growth, verdict):
    assert found(swept(saturated(new_run(tmp_path)), rate, growth)).verdict == verdict


@pytest.mark.parametrize(
    ("rate", "growth", "verdict"), [(21, 1, "pass"), (19, 0, "pass"), (24, 4, "inconclusive")]
)
def test_an_unclear_trend_is_excused_only_beside_mu(tmp_path, rate, growth, verdict):
    findings = found(swept(saturated(new_run(tmp_path)), rate, growth, wander=14))
    assert [doubt.kind for _, doubt in findings.doubts] == ["unclear_trend"]
    assert findings.verdict == verdict


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("foreign_traffic", {"output_tokens": lambda t: 2200 * t}),
        ("partial_metrics", {"output_tokens": lambda t: 1000 * t}),
        ("restart", {"output_tokens": lambda t: 2000 * (t % 20)}),
        ("cache_hits", {"cache_hits": lambda t: 500 * t}),
        ("not_saturated", {"waiting": lambda t: 0}),
        ("short_window", {"seconds": 9}),
    ],
)
def test_a_doubtful_measurement_is_inconclusive_though_it_agrees(tmp_path, kind, change):
    findings = found(saturated(new_run(tmp_path), **change))
    assert [doubt.kind for _, doubt in findings.doubts] == [kind]
    assert findings.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("cut_off_s", "scraped_s", "kinds"),
    [(30.1, 39, []), (30.1, 33.5, ["foreign_traffic"]), (33.1, 42, ["late_client"])],
)
def test_a_slow_cut_off_is_neither_a_stall_nor_foreign_traffic(
    tmp_path, cut_off_s, scraped_s, kinds
):
    """The client is busy from 30 s to 33 s, and the server makes 6 s of unread tokens."""
    writer = saturated(new_run(tmp_path))
    left = RequestRow(600, "cancelled", 29, 29, None, None, cut_off_s, 100, 100, None, None, 0, "")
    writer.append_requests(0, [left], b"")
    writer.append("client", 0, [ClientRow(33, 670, 0, 0, 0, 600, 0, 60_000, 60_000, 9e6, 2.9, 4)])
    writer.append("server", 0, [ServerRow(scraped_s, 0, output_tokens=72_000)])
    (data,) = load_run(writer.folder).stages
    assert [doubt.kind for doubt in stage_doubts(data, latency(data))] == kinds


def test_a_preempted_request_finding_its_own_blocks_is_no_unplanned_hit(tmp_path):
    counters = {
        "prompt_tokens": lambda t: 2000 * t,
        "cache_queries": lambda t: 2600 * t,
        "cache_hits": lambda t: 500 * t,
    }
    assert found(saturated(new_run(tmp_path), **counters)).verdict == "pass"


@pytest.mark.parametrize(
    ("limit", "capacity", "change"),
    [
        ("max_num_seqs", {}, {}),
        ("kv_cache", {}, {"kv_usage": lambda t: 0.99}),
        # Far from full, but the next prompt cannot fit.
        ("kv_cache", {"kv_tokens": 250}, {"kv_usage": lambda t: 0.62}),
        ("token_budget", {"token_budget": 80}, {}),
        ("frontend", {}, {"waiting": lambda t: 0}),
        ("unknown", {"max_num_seqs": 256}, {}),
    ],
)
def test_the_limit_is_what_the_server_ran_into(tmp_path, limit, capacity, change):
    capacity = Capacity(**{"kv_tokens": 100_000, "token_budget": 512} | capacity)
    assert found(saturated(new_run(tmp_path, capacity), **change)).rows[0].limit == limit


@pytest.mark.parametrize("counted", [1, 2, 8, float("nan")])
def test_the_step_time_is_right_however_often_a_step_is_counted(tmp_path, counted):
    findings = found(saturated(new_run(tmp_path), steps=lambda t: counted * t / STEP_S))
    assert findings.stages[0].bottleneck.step_time_s == pytest.approx(STEP_S, rel=0.002)


def test_a_budget_stated_too_low_does_not_bend_the_step_time(tmp_path):
    findings = found(saturated(new_run(tmp_path, Capacity(kv_tokens=100_000, token_budget=40))))
    assert findings.stages[0].bottleneck.step_time_s == pytest.approx(STEP_S, rel=0.002)


def test_retraced_steps_are_not_rounded_up(tmp_path):
    # A prompt is 2.5 steps of what the budget leaves, and large beside this cache.
    findings = found(saturated(new_run(tmp_path, Capacity(kv_tokens=990, token_budget=60))))
    assert findings.stages[0].bottleneck.step_time_s == pytest.approx(STEP_S, rel=0.01)


def test_a_run_that_did_not_reach_its_end_never_passes(tmp_path):
    writer = saturated(new_run(tmp_path))
    writer.run.complete = False
    writer.save_manifest()
    assert found(writer).verdict == "inconclusive"


AS_SEEN = {"running": 40, "kv_usage": 0.06}


@pytest.mark.parametrize(
    ("predicted", "assumed", "named"),
    [
        (15, {"running": 30}, "40 requests ran at once, not 30"),
        (15, {"kv_usage": 0.9}, "the KV cache was 6% full, not 90%"),
        (25, {"step_time_s": 0.016}, "a step took 20 ms, not 16 ms"),
        # Two errors that cancel are no reason for a Pass.
        (20, {"running": 80, "step_time_s": 0.04}, "not 80; a step took 20 ms, not 40 ms"),
    ],
)
def test_a_server_that_contradicts_the_prediction_gets_no_verdict(
    tmp_path, predicted, assumed, named
):
    findings = found(saturated(new_run(tmp_path), predicted, assumed=AS_SEEN | assumed))
    ((_, doubt),) = findings.doubts
    assert (findings.verdict, doubt.kind, named in doubt.message) == (
        "inconclusive",
        "contradicted",
        True,
    )
    assert "sustains 20.0 requests a second" in headline(findings).points[0]


@pytest.mark.parametrize(("running", "verdict"), [(40, "fail"), (60, "inconclusive")])
def test_slower_steps_fail_against_another_machines_profile_if_all_else_agrees(
    tmp_path, running, verdict
):
    assumed = AS_SEEN | {"step_time_s": 0.016, "running": running}
    run = new_run(tmp_path, reference="good.json")
    assert found(saturated(run, 25, assumed=assumed)).verdict == verdict


@pytest.mark.parametrize(("interval", "verdict"), [((24, 26), "fail"), ((19, 32), "inconclusive")])
def test_a_gap_within_the_predictions_own_error_is_no_failure(tmp_path, interval, verdict):
    assumed = AS_SEEN | {"mu_interval": interval}
    assert found(saturated(new_run(tmp_path), 25, assumed=assumed)).verdict == verdict


@pytest.mark.parametrize(
    ("rate", "growth", "change", "named"),
    [
        (16, 4, {"step_s": 0.033}, "a step took 33 ms at this rate, and 20 ms"),
        (40, 10, {"step_s": 0.0133}, "a step took 13.3 ms"),
        (16, 4, {"waiting": lambda t: 0}, "The API server fell behind"),
        (40, 30, {"scraped_s": [0, 30]}, "The API server fell behind"),
    ],
    ids=["slower", "faster", "starved front end", "no scrape answered"],
)
def test_a_sweep_of_a_server_whose_speed_moved_is_inconclusive(
    tmp_path, rate, growth, change, named
):
    findings = found(swept(saturated(new_run(tmp_path)), rate, growth, **change))
    ((_, doubt),) = findings.doubts
    assert (findings.verdict, doubt.kind, named in doubt.message) == (
        "inconclusive",
        "speed_moved",
        True,
    )


def test_no_sweep_fails_a_server_that_the_theory_does_not_describe(tmp_path):
    run = new_run(tmp_path, Capacity(kv_tokens=100_000, token_budget=512, departure="lock_step"))
    assert found(swept(saturated(run), 40, 10)).verdict == "inconclusive"


def test_behind_a_prefill_proxy_an_empty_queue_blames_no_front_end(tmp_path):
    run = new_run(tmp_path, Capacity(kv_tokens=100_000, departure="disaggregated"))
    findings = found(saturated(run, waiting=lambda t: 0))
    assert (findings.rows[0].limit, findings.valid) == ("unknown", True)
