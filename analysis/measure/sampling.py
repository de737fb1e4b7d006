"""How far a hundred test rows leave μ uncertain for the data set that they stand for."""

import numpy as np
from scipy.special import stdtrit

from analysis.theory.bounds import PAPER_CHUNK_TOKENS
from workloads.model import Listed, Mix


def row_error(mix: Mix) -> float:
    """The 95% half-width of the rows' mean cost, as a share of it.

    A row's cost lies between its tokens and its token-steps of cache, so the wider is taken.
    """
    (rows,) = mix.classes
    assert isinstance(rows, Listed)
    prompts, outputs = rows.pairs.astype(np.float64)
    count = len(prompts)
    if count < 2:
        return 1.0
    token_steps = prompts * (prompts / PAPER_CHUNK_TOKENS / 2 + outputs) + outputs**2 / 2
    spread = max(cost.std(ddof=1) / cost.mean() for cost in (prompts + outputs, token_steps))
    return float(stdtrit(count - 1, 0.975) * spread / count**0.5)
