"""Whole calibrations of curves whose truth is known, on an engine with a clock of its own."""

import math
import random
from dataclasses import replace

import msgspec
import pytest

from analysis.run.gpu_check import DecoderStep
from analysis.theory.decoder_steps import decoder_steps
from analysis.theory.setup import Setup
from analysis.theory.simulation import as_records, step_times_s
from analysis.theory.typical import Typical
from harness.experiments import calibrate
from harness.experiments.calibrate import LIMIT_S
from harness.servers.virtual.batch import Batch
from harness.servers.virtual.cards import CARDS
from tests.harness.offline_engine import calibrated

A100 = CARDS["a100-40gb"]
SMALL = {"kv_tokens": 6400, "token_budget": 256}
# Steps of four workloads, of which no calibration knows.
UNSEEN = [step for step in decoder_steps() if step.workload]


def dense_s(tokens):
    return math.hypot(0.013, 7e-5 * tokens)


def few_are_dear(batch):
    """Long requests leave the GPU idle unless there are many, above all beside prefill."""
    crowd = max(len(batch.decodes), 1)
    factor = 1.6 + 6 / crowd**0.7 if batch.chunks else 1 + 2 / crowd
    return dense_s(batch.tokens) + 1.1e-7 * factor * sum(batch.decodes) + 4e-9 * batch.pairs


def coarse_graphs(batch):
    padded = 1 << (batch.tokens - 1).bit_length()
    gpu_s = dense_s(padded) if padded <= 512 else dense_s(batch.tokens) + 6e-3
    return gpu_s + 0.014 * (batch.context / 131_072) ** 0.8 * (2 if batch.chunks else 1)


def batch_of(step):
    decodes = [cached + 1 for cached, tokens in step.requests if tokens == 1]
    return Batch(decodes, [request for request in step.requests if request[1] > 1])


def gap(profile, card, steps):
    predicted_s = step_times_s(profile.cost, as_records([step.step for step in steps])).mean()
    true_s = sum(card.step_time_s(batch_of(step)) for step in steps) / len(steps)
    return predicted_s / (true_s + card.stall_chance * card.stall_s) - 1


@pytest.mark.parametrize(
    "card",
    [
        CARDS["mixed-1.6"],
        CARDS["mixed-3"],
        replace(CARDS["tiled"], kv_tokens=131_000),
        replace(A100, name="few are dear", step_time_s=few_are_dear),
        replace(A100, name="coarse graphs", step_time_s=coarse_graphs),
        replace(A100, name="stalls", stall_chance=0.02, stall_s=0.05),
    ],
    ids=lambda card: card.name,
)
def test_unseen_workloads_are_predicted_within_the_stated_error(monkeypatch, card):
    profile = calibrated(card, monkeypatch)
    assert profile.server_time_s <= LIMIT_S
    for workload in {step.workload for step in UNSEEN}:
        steps = [step for step in UNSEEN if step.workload == workload]
        assert abs(gap(profile, card, steps)) < min(profile.error, 0.04), workload


def test_a_smooth_server_is_let_go_early_and_a_rough_one_is_timed_to_the_end(monkeypatch):
    smooth = calibrated(A100, monkeypatch, **SMALL)
    rough = calibrated(replace(A100, noise=0.4), monkeypatch, **SMALL)
    assert smooth.error < 0.025 < rough.error
    assert 2 * smooth.server_time_s < rough.server_time_s <= LIMIT_S


def test_a_check_that_misses_widens_the_error(monkeypatch):
    checking, check = [], calibrate.check_profile

    async def noted(*arguments):
        checking.append(True)
        checks = await check(*arguments)
        checking.clear()
        return checks

    monkeypatch.setattr(calibrate, "check_profile", noted)
    card = replace(
        A100, step_time_s=lambda batch: A100.step_time_s(batch) * (1.1 if checking else 1)
    )
    profile = calibrated(card, monkeypatch, **SMALL)
    assert [check.gap for check in profile.checks] == pytest.approx([0.1, 0.1], abs=0.02)
    assert profile.error > 0.1


@pytest.mark.parametrize("seed", [0, 2, 8])
def test_a_workloads_own_steps_are_timed_if_the_curve_is_uneven(monkeypatch, seed):
    """They are all slower than their neighbours, and must not be taken for stalls."""

    def with_a_bump(batch):
        there = batch.chunks and 45 <= len(batch.decodes) <= 55 and 25_000 < batch.context < 35_000
        return few_are_dear(batch) + (0.02 if there else 0)

    card, steps = (
        replace(A100, step_time_s=with_a_bump),
        [DecoderStep(((600, 1),) * 50 + ((0, 400),))],
    )
    profile = calibrated(card, monkeypatch, [Typical(50, 560, 400, 400)], engine={"seed": seed})
    assert gap(profile, card, steps) > -0.1
    assert seed or gap(calibrated(card, monkeypatch), card, steps) < -0.2


@pytest.mark.parametrize(
    ("limits", "engine", "slowness"),
    [
        ({"max_num_seqs": 1}, {}, 1),
        ({"max_num_seqs": 2, "block_size": 128}, {"longest": 256}, 1),
        ({}, {"stream_interval": 8}, 1),
        ({"kv_tokens": 1_000_000, "max_num_seqs": 1024, "token_budget": 8192}, {}, 15),
    ],
    ids=["one slot", "short requests", "stream interval", "slow and large"],
)
def test_servers_with_odd_limits_are_calibrated_in_time(monkeypatch, limits, engine, slowness):
    card = replace(A100, step_time_s=lambda batch: slowness * A100.step_time_s(batch))
    profile = calibrated(card, monkeypatch, engine=engine, **SMALL | limits)
    steps = [DecoderStep(((100, 1),)), DecoderStep(((0, 120),))]
    assert profile.server_time_s <= LIMIT_S
    assert abs(gap(profile, card, steps)) < 0.04
    assert profile.error < 0.15


def test_the_virtual_a100_pads_runs_eagerly_and_is_noisy():
    def step_s(decodes, chunk=0, **settings):
        return A100.step_time_s(Batch([1000] * decodes, [(0, chunk)] if chunk else [], **settings))

    assert (step_s(64, 64) - step_s(0, 128)) / (step_s(64) - step_s(0, 64)) == pytest.approx(
        2.3, 0.02
    )
    assert step_s(0, 273) - step_s(0, 272) > 50 * (step_s(0, 272) - step_s(0, 271))
    assert step_s(0, 96, max_num_seqs=24) > step_s(0, 96) + 9e-4
    chance = random.Random(0)
    assert len({A100.draw_step_s(Batch([10]), chance) for _ in range(5)}) == 5


@pytest.mark.parametrize(("timed", "served"), [(256, 48), (48, 256)])
@pytest.mark.parametrize("name", ["a100-40gb", "tiled"])
def test_another_max_num_seqs_moves_the_change_to_eager_steps(monkeypatch, name, timed, served):
    """The A100's jump past its largest graph moves. The other card's is a tile, and stays."""
    card = replace(CARDS[name], noise=0)
    profile = calibrated(card, monkeypatch, kv_tokens=12_800, max_num_seqs=timed)
    capacity = msgspec.structs.replace(profile.server.capacity, max_num_seqs=served)
    step = DecoderStep(((200, 1),) * 20 + ((0, 172),))
    (predicted_s,) = step_times_s(Setup(profile, capacity).cost, as_records([step.step]))
    true_s = card.step_time_s(replace(batch_of(step), max_num_seqs=served))
    assert predicted_s == pytest.approx(true_s, abs=3.3e-4)
