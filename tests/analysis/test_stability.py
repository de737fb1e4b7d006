from collections import Counter

import numpy as np
import pandas as pd
import pytest

from analysis.measure.stability import stability
from analysis.run.schema import Load, Stage


def queue_with_random_service(load, seed, mu=10, ticks=1050):
    """Watched for 1,050 service times, as long as a sweep extends an unclear rate."""
    generator = np.random.default_rng(seed)
    arrivals = generator.poisson(load * mu / 10, ticks)
    walk = np.cumsum(arrivals - generator.binomial(2, mu / 20, ticks))
    queue = walk - np.minimum(np.minimum.accumulate(walk), 0)
    columns = {"time_s": np.arange(ticks) / 10, "sent": arrivals.cumsum(), "unstarted": queue}
    client = pd.DataFrame(columns).assign(cohort_unstarted=0)
    return stability(client, Stage(purpose="sweep", load=Load(rate=load * mu)))


@pytest.mark.parametrize(("load", "trend"), [(0.5, "bounded"), (0.8, "bounded"), (1.5, "growing")])
def test_the_trend_is_nearly_always_found_and_never_reversed(load, trend):
    trends = Counter(queue_with_random_service(load, seed).trend for seed in range(100))
    assert trends[trend] >= 90
    assert trends.keys() <= {trend, "unclear"}


def test_the_growth_interval_covers_the_excess():
    intervals = [queue_with_random_service(2, seed).interval for seed in range(200)]
    assert sum(low <= 10 <= high for low, high in intervals) >= 190
