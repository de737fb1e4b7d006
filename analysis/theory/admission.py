"""When a prompt is a large part of the cache, what counts is whether the next one fits.

The cache cannot then be treated as a fluid, so a queue of typical requests is walked through it.
"""

from collections.abc import Iterator
from itertools import islice

from analysis.run.schema import Capacity, Limit
from analysis.theory.sharing import Sharing
from workloads.draws import Draw, draw

# A limit is said to bind when it is at least this much used.
FULL = 0.85
_LARGE_SHARE = 0.1
_REQUESTS = 4096


def prompts_are_large(shared: Sharing, capacity: Capacity) -> bool:
    waiting = shared.own_prompt(2) / shared.own_prompt(1)
    return bool(capacity.kv_tokens and waiting > _LARGE_SHARE * capacity.kv_tokens)


def walk(shared: Sharing, capacity: Capacity, budget: int) -> tuple[Limit, float]:
    """What mostly holds the queue up, and the steps from one admission to the next."""
    assert capacity.kv_tokens
    own, computed = shared.prompt_shares()
    now = 0.0
    blocked: dict[Limit, float] = {"kv_cache": 0.0, "max_num_seqs": 0.0}
    # For each: the step at which it ends, and what it holds less the step number.
    running: list[tuple[float, float]] = []
    for request in islice(_every_turn(draw(shared.mix, (0,), evenly=True)), _REQUESTS):
        needed = own * request.prompt + capacity.block_size / 2
        while running := [each for each in running if each[0] > now]:
            no_slot = len(running) == capacity.max_num_seqs
            held = sum(each[1] for each in running) + now * len(running)
            if not no_slot and held + needed <= capacity.kv_tokens:
                break
            blocked["max_num_seqs" if no_slot else "kv_cache"] += min(running)[0] - now
            now = min(running)[0]
        now += computed * request.prompt / max(budget - len(running), 1)
        running.append((now + request.output - 1 + capacity.async_scheduling, needed - now))
    busy = 1 - sum(blocked.values()) / now
    limit: Limit = "token_budget" if busy >= FULL else max(blocked, key=blocked.__getitem__)
    return limit, now / _REQUESTS


def _every_turn(firsts: Iterator[Draw]) -> Iterator[Draw]:
    for first in firsts:
        turn: Draw | None = first
        while turn:
            yield turn
            turn = turn.then
