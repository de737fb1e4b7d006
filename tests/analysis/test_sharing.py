import pytest

from analysis.run.schema import Capacity
from analysis.theory.bounds import predict
from tests.fitting import load_workload


def predicted(workload, **capacity):
    fields = {"kv_tokens": 100_000, "token_budget": 8192} | capacity
    return predict(load_workload(workload).blended(), Capacity(**fields), 0.02)


def test_a_shared_prefix_costs_one_copy_of_itself():
    shared = predicted("prefix=20000,prompt=160,output=800")
    without = predicted("prompt=160,output=800", kv_tokens=80_000)
    assert shared.mu_predicted == pytest.approx(without.mu_predicted, rel=0.01)
    assert shared.cached_tokens == 20_000


@pytest.mark.parametrize(
    ("settings", "caching"), [("prefixes=1", False), ("prefixes=1000000", True)]
)
def test_a_prefix_that_cannot_be_found_costs_its_whole_length(settings, caching):
    shared = predicted(f"prefix=1000,{settings},prompt=160,output=800", prefix_caching=caching)
    whole = predicted("prompt=1160,output=800")
    assert shared.mu_predicted == pytest.approx(whole.mu_predicted, rel=0.001)


def test_two_prompts_that_cannot_share_the_cache_take_turns():
    alone = predicted("prompt=60000,output=200", token_budget=2000)
    assert alone.limit == "kv_cache"
    assert alone.mu_predicted == pytest.approx(1 / (0.02 * (30 + 200)), rel=0.01)


def test_large_prompts_that_leave_at_once_are_bound_by_the_budget():
    brief = predicted("prompt=30000,output=4", token_budget=2000)
    assert brief.limit == "token_budget"
    assert brief.mu_predicted == pytest.approx(2000 / 30_000 / 0.02, rel=0.01)
