from itertools import islice

import numpy as np
import pytest

from tests.fitting import load_workload
from workloads.arrivals import arrival_times
from workloads.draws import draw, draw_phases, steady_cohort
from workloads.prompts import Prompts

(MIX,) = load_workload("weight=3,prompt=1..99,output=10..30;weight=1,prompt=250,output=100").phases


def take(source, count):
    return np.array([each[:2] for each in islice(source, count)])


@pytest.mark.parametrize(("evenly", "count", "error"), [(False, 50_000, 0.01), (True, 256, 0.005)])
def test_draws_have_the_mixs_means_and_sobol_gets_there_sooner(evenly, count, error):
    assert take(draw(MIX, [1], evenly=evenly), count).mean(0) == pytest.approx([100, 40], rel=error)


def test_the_seed_fixes_the_lengths():
    first, again, other = (take(draw(MIX, [seed]), 50).tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_phases_come_in_order():
    outputs = take(draw_phases(load_workload("pd-mixed").phases, [0], 400), 400)[:, 1]
    assert outputs[:200].max() <= 1066 < outputs[200:].max()


def test_a_cohort_holds_the_context_of_a_steady_server_oldest_first():
    held = take(steady_cohort(MIX, 1024, [0]), 1024)[:, 0].mean()
    assert held + 1 == pytest.approx(MIX.context_tokens / 40, rel=0.01)
    (fixed,) = load_workload("prompt=10,output=100").phases
    cohort = steady_cohort(fixed, 64, [0])
    assert {each.prompt + each.output for each in cohort} == {110}
    assert cohort == sorted(cohort, reverse=True)


@pytest.mark.parametrize("cv", [0, 1, 0.5, 3])
def test_arrivals_have_the_rate_and_spread_asked_for(cv):
    gaps = np.diff(list(islice(arrival_times(20, cv, [0]), 200_000)))
    assert gaps.mean() == pytest.approx(0.05, rel=0.02)
    assert gaps.std() / gaps.mean() == pytest.approx(cv, rel=0.03, abs=1e-6)


def test_prompts_are_exact_and_never_begin_alike():
    pieces = [b" %d" % n for n in range(100)]
    makers = Prompts(pieces, 5000, salt=1), Prompts(pieces, 5000, salt=1)
    assert [len(makers[0].make(n).split()) for n in (0, 1, 8, 9, 5000)] == [0, 1, 8, 9, 5000]
    heads = {tuple(maker.make(40).split()[:8]) for maker in makers for _ in range(5000)}
    assert len(heads) == 10_000


def test_prompts_share_their_prefix_and_nothing_after_it():
    (mix,) = load_workload("prefix=50,prefixes=3,prompt=20,output=1").phases
    maker = Prompts([b" %d" % n for n in range(100)], 70, salt=1)
    prompts = [maker.make(d.prompt, d.shared).split() for d in islice(draw(mix, [0]), 200)]
    assert [len({tuple(each[:end]) for each in prompts}) for end in (9, 50, 59)] == [3, 3, 200]


def test_each_turn_begins_with_the_one_before():
    (mix,) = load_workload("turns=3,prompt=10,output=5").phases
    maker = Prompts([b" %d" % n for n in range(100)], 40, salt=1)
    first = next(draw(mix, [0]))
    turns = first, first.then, first.then.then
    one, two, three = (maker.make(turn.prompt, turn.shared).split() for turn in turns)
    assert (len(one), len(two), len(three), turns[2].then) == (10, 25, 40, None)
    assert (two[:10], three[:25]) == (one, two)
    assert mix.moment(prompt=1) == pytest.approx(25)
