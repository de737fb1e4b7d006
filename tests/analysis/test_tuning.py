from pathlib import Path

import pytest

from analysis.decide.slo import parse_slos
from analysis.decide.tuning import Tuner
from analysis.run.schema import Pools
from analysis.theory.demand import Demand
from harness.load.router import Router
from tests.profiles import FLAT, setup_of, traffic_of, write_profile

SHORT = "prompt=10..100,output=10..30"


def test_too_few_slots_are_raised_and_the_command_is_printed(inline, tmp_path):
    write_profile(tmp_path / "p.json", max_num_seqs=4, kv_tokens=2048)
    found = inline(f"tune -w {SHORT} --slo 'ttft_p90<300ms' --profile p.json --json").json
    given, best = found["candidates"][0], found["best"]
    assert best["settings"]["max_num_seqs"] > 16
    assert best["rate_simulated"] > 3 * given["rate_simulated"]
    assert best["rate_measured"] is None
    assert found["serve"].startswith("vllm serve m --max-num-seqs")


def test_settings_that_cannot_be_bettered_are_left(inline, tmp_path):
    write_profile(tmp_path / "p.json", cost=FLAT, kv_tokens=1024)
    result = inline("tune -w prompt=900,output=20 --slo 'ttft_p50<60s' --profile p.json")
    assert (result.code, "already the best" in result.out) == (0, True)


def test_a_larger_budget_is_found_that_gains_only_with_fewer_slots(inline):
    profile = Path(__file__).parents[1] / "fixtures/virtual-a100-twice-as-fast.json"
    question = "-w prompt=100..700,output=10..30 --slo ttft_p90<250ms,tpot_p90<15ms"
    best = inline(f"tune {question} --profile {profile} --json").json["best"]["settings"]
    assert (best["token_budget"], best["max_num_seqs"]) == (384, 16)


def test_long_prompts_on_a_replica_of_their_own_spare_the_short():
    traffic = traffic_of(f"{SHORT},weight=15;prompt=6000,output=10,weight=1")
    tuner = Tuner(Demand(traffic, 1.0), setup_of(engines=2), parse_slos(["ttft_p90<100ms"]), True)
    pools = next(each for each in tuner._poolings() if 100 < each.upto < 6000)
    divided = type(tuner.base)(**vars(tuner.base) | {"pools": pools})
    assert tuner.simulated(divided, 0.2).rate > 2 * tuner.simulated(tuner.base, 0.2).rate


@pytest.mark.parametrize("policy", ["round-robin", "least-outstanding"])
def test_each_pool_gets_its_own_prompts_in_turn(policy):
    router = Router(3, policy, Pools(short=2, upto=100))
    assert [router.choose(prompt) for prompt in (100, 101, 5, 5, 9000, 5)] == [0, 2, 1, 0, 2, 1]
