"""vLLM's scheduler, step for step, for engines behind a router. `simulation` is its front door.

All that numba compiles is in this file, since its cache notices changes to one file only.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import numpy as np

NONE = -1
ROUND_ROBIN, LEAST_OUTSTANDING, VLLM_BALANCER = range(3)
# Why a step admitted no more.
NO_QUEUE, NO_BLOCKS, NO_SLOT, NO_BUDGET = range(4)
# Of a step cost's correction.
AXES, CORNERS = 4, 16


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    fields = [(name, "f8") for name in floats.split()]
    return np.dtype(fields + [(name, "i4") for name in integers.split()], align=True)


# `length` counts the prompt and every token sampled, even by a step still in flight. A request's
# blocks are `tables[table:][:held]`, and the first `hashed` of them can be found in the cache.
REQUEST = _record(
    "length computed plain_steps sampled_at prompt total held hashed table shared_at "
    "shared_blocks then behind engine preemptions cached first_among last_among",
    "sent_s first_s last_s",
)
# Free blocks form a ring, least recently used first. `twin` is the next that has the same key.
BLOCK = _record("users key twin before after")
ENGINE = _record("ring free running waiting ending front back step", "clock_s busy_until_s")
STEP = _record(
    "engine running free preempted stopped_by",
    "end_s tokens sequences context pairs decodes decode_context",
)


class Rules(NamedTuple):
    blocks: int
    block_size: int
    watermark_blocks: int
    token_budget: int
    # 1 if a step is planned while the one before it runs.
    ahead: int
    prefix_caching: bool
    router: int
    # If not 0, send whenever an engine's queue is shorter than this, not at given times.
    backlog: int


class Cost(NamedTuple):
    """A StepCost, as compiled code takes it."""

    tokens: Any
    seconds: Any
    per_sequence_s: float
    per_context_s: float
    per_pair_s: float
    overlap: float
    per_mixed_context_s: float
    # The correction's four axes, one after another; where each begins; and its factors, if any.
    sizes: Any
    axes_at: Any
    factors: Any


class State(NamedTuple):
    requests: Any
    blocks: Any
    engines: Any
    # For each engine, its running requests in the order of their admission.
    running: Any
    tables: Any
    # The keys of the blocks that prompts may share; and for each key, a block that holds it.
    shared_keys: Any
    holders: Any
    # Conversations' next turns, as their last ones are answered.
    turns: Any


def _compiled[F: Callable[..., Any]](function: F) -> F:
    # Nothing here allocates, and counting references would take most of the time.
    return cast(F, numba.njit(cache=True, nogil=True, forceinline=True, _nrt=False)(function))


@_compiled
def _locate(cost: Cost, axis: int, size: float) -> tuple[int, float]:
    """The node of an axis at or below this size, and how far it is from there to the next."""
    first, last = cost.axes_at[axis], cost.axes_at[axis + 1] - 1
    node = first
    while node < last - 1 and cost.sizes[node + 1] <= size:
        node += 1
    low, high = cost.sizes[node], cost.sizes[node + 1]
    return node - first, min((size - low) / (high - low), 1.0)


@_compiled
def _cell(cost: Cost, step: Any) -> Any:
    chunk = step.tokens - step.decodes
    return (
        _locate(cost, 0, chunk),
        _locate(cost, 1, step.pairs / max(chunk, 1.0)),
        _locate(cost, 2, step.decodes),
        _locate(cost, 3, step.decode_context / max(step.decodes, 1.0)),
    )


@_compiled
def _corner(cost: Cost, cell: Any, corner: int) -> tuple[int, float]:
    """Where one of a cell's corners is among the factors, and its weight."""
    index, weight = 0, 1.0
    for axis in range(AXES):
        (node, share), upper = cell[axis], corner >> (AXES - 1 - axis) & 1
        index = index * (cost.axes_at[axis + 1] - cost.axes_at[axis]) + node + upper
        weight *= share if upper else 1 - share
    return index, weight


@_compiled
def weigh_corners(cost: Cost, steps: Any, indices: Any, weights: Any) -> None:
    for row in range(len(steps)):
        cell = _cell(cost, steps[row])
        for corner in range(CORNERS):
            indices[row, corner], weights[row, corner] = _corner(cost, cell, corner)


@_compiled
def _correction(cost: Cost, step: Any) -> float:
    cell, factor = _cell(cost, step), 0.0
    # A step without prefill is at the first node of the first two axes.
    for corner in range(CORNERS if step.pairs else CORNERS // 4):
        index, weight = _corner(cost, cell, corner)
        factor += weight * cost.factors[index]
    return factor


@_compiled
def step_time_s(cost: Cost, step: Any) -> float:
    knot = 1
    while knot < len(cost.tokens) - 1 and cost.tokens[knot] < step.tokens:
        knot += 1
    low, high = cost.tokens[knot - 1], cost.tokens[knot]
    rise = cost.seconds[knot] - cost.seconds[knot - 1]
    dense = cost.seconds[knot - 1] + rise * (step.tokens - low) / (high - low)
    computing = dense - cost.seconds[0] + cost.per_pair_s * step.pairs
    reading = cost.per_context_s * step.context
    if step.pairs:
        reading += cost.per_mixed_context_s * step.decode_context
    fixed = cost.seconds[0] + cost.per_sequence_s * step.sequences
    total: float = fixed + computing + reading - cost.overlap * min(computing, reading)
    return total * _correction(cost, step) if len(cost.factors) else total


@_compiled
def time_steps(cost: Cost, steps: Any, seconds: Any) -> None:
    for index in range(len(steps)):
        seconds[index] = step_time_s(cost, steps[index])


@_compiled
def _key(state: State, request: Any, place: int) -> Any:
    """Stands for the hash of a request's tokens up to the end of this block, on its engine."""
    if place < request.shared_blocks:
        shared = state.shared_keys[request.shared_at + place]
        return len(state.tables) + shared * len(state.engines) + request.engine
    return request.table + place


@_compiled
def _take(state: State, engine: Any, request: Any, index: int) -> None:
    block = state.blocks[index]
    if not block.users:
        state.blocks[block.before].after = block.after
        state.blocks[block.after].before = block.before
        engine.free -= 1
    block.users += 1
    state.tables[request.table + request.held] = index
    request.held += 1


@_compiled
def _allocate(state: State, engine: Any, request: Any) -> None:
    index = state.blocks[engine.ring].after
    block = state.blocks[index]
    if block.key != NONE:
        holder = state.holders[block.key]
        if holder == index:
            state.holders[block.key] = block.twin
        else:
            while state.blocks[holder].twin != index:
                holder = state.blocks[holder].twin
            state.blocks[holder].twin = block.twin
        block.key = block.twin = NONE
    _take(state, engine, request, index)


@_compiled
def _hash(state: State, rules: Rules, request: Any, tokens: int) -> None:
    """Enter in the cache the blocks that the first `tokens` fill."""
    while rules.prefix_caching and (request.hashed + 1) * rules.block_size <= tokens:
        index = state.tables[request.table + request.hashed]
        key = state.blocks[index].key = _key(state, request, request.hashed)
        holder = state.holders[key]
        if holder == NONE:
            state.holders[key] = index
        else:
            while state.blocks[holder].twin != NONE:
                holder = state.blocks[holder].twin
            state.blocks[holder].twin = index
        request.hashed += 1


@_compiled
def _release(state: State, engine: Any, request: Any) -> None:
    """Blocks with nothing to remember are used again first, and a prompt's start last."""
    for place in range(request.held - 1, -1, -1):
        index = state.tables[request.table + place]
        block = state.blocks[index]
        block.users -= 1
        if not block.users:
            block.before = engine.ring if block.key == NONE else state.blocks[engine.ring].before
            block.after = state.blocks[block.before].after
            state.blocks[block.before].after = state.blocks[block.after].before = index
            engine.free += 1
    request.held = request.hashed = request.computed = request.plain_steps = 0


@_compiled
def _preempt(state: State, engine: Any, index: int) -> None:
    """The victim keeps its tokens and goes to the front, unless its last is already in flight."""
    victim = state.requests[index]
    _release(state, engine, victim)
    victim.preemptions += 1
    engine.running -= 1
    if victim.length < victim.total:
        victim.behind, engine.front = engine.front, index
        if not engine.waiting:
            engine.back = index
        engine.waiting += 1
    else:
        _answered(state, engine, victim)


@_compiled
def _admit(state: State, rules: Rules, engine: Any, request: Any) -> bool:
    """It needs room for all its tokens so far, less what others already hold of them."""
    needed = -(-request.length // rules.block_size)
    hits = 0
    while (hits + 1) * rules.block_size < request.length:
        holder = state.holders[_key(state, request, hits)]
        if holder == NONE:
            break
        needed -= state.blocks[holder].users > 0
        hits += 1
    if needed + (rules.watermark_blocks if engine.running else 0) > engine.free:
        return False
    for place in range(hits):
        _take(state, engine, request, state.holders[_key(state, request, place)])
    request.hashed, request.computed = hits, hits * rules.block_size
    if not request.preemptions:
        request.cached = request.computed
    return True


@_compiled
def _decode_plainly(state: State, running: Any, step: int) -> tuple[int, int]:
    """Most of the work: a token for each request in turn, while that begins, fills and ends
    nothing. Returns how many there were, and their context."""
    count = context = 0
    for index in running:
        request = state.requests[np.uint32(index)]
        if not request.plain_steps:
            break
        context += request.length
        request.plain_steps -= 1
        request.computed, request.length = request.length, request.length + 1
        request.sampled_at = step
        count += 1
    return count, context


@_compiled
def _schedule(state: State, rules: Rules, engine: Any, running: Any, step: Any) -> bool:
    """Plan one step. Returns whether it gives any request its first or last token."""
    budget, place, eventful = rules.token_budget, 0, False
    sequences = context = decodes = decode_context = preempted = 0
    pairs, number = 0.0, engine.step
    step.stopped_by = NO_BUDGET
    while budget:
        plain, behind = _decode_plainly(state, running[place : engine.running][:budget], number)
        place, budget, sequences = place + plain, budget - plain, sequences + plain
        context, decodes, decode_context = (
            context + behind,
            decodes + plain,
            decode_context + behind,
        )
        if not budget:
            break
        if place == engine.running:
            if not engine.waiting or preempted or place == len(running):
                full = NO_BLOCKS if preempted else NO_SLOT
                step.stopped_by = full if engine.waiting else NO_QUEUE
                break
            head = state.requests[engine.front]
            if not _admit(state, rules, engine, head):
                step.stopped_by = NO_BLOCKS
                break
            running[place], engine.front = engine.front, head.behind
            engine.waiting -= 1
            engine.running += 1
        request = state.requests[running[place]]
        if request.length == request.total:  # It holds its blocks until its last token is out.
            place += 1
            continue
        tokens = min(request.length - request.computed, budget)
        reach = request.computed + tokens
        if reach > (request.held + engine.free) * rules.block_size:
            _preempt(state, engine, running[engine.running - 1])
            preempted += 1
            continue
        while reach > request.held * rules.block_size:
            _allocate(state, engine, request)
        # A block cannot be hashed while one of its tokens is still being sampled.
        known = reach - (rules.ahead if request.sampled_at == number - 1 else 0)
        _hash(state, rules, request, known)
        if tokens > 1:
            pairs += tokens * (request.computed + tokens / 2)
        else:
            decodes, decode_context = decodes + 1, decode_context + reach
        request.computed = reach
        if reach == request.length:
            request.length += 1
            request.sampled_at = number
            until = min(request.held * rules.block_size, request.total - 2)
            if rules.prefix_caching:
                until = min(until, (request.hashed + 1) * rules.block_size - 1 + rules.ahead)
            request.plain_steps = max(until - reach, 0)
            eventful |= reach == request.prompt or request.length == request.total
        budget -= tokens
        sequences += 1
        context += reach
        place += 1
    step.tokens, step.sequences, step.context = rules.token_budget - budget, sequences, context
    step.pairs, step.preempted = pairs, preempted
    step.decodes, step.decode_context = decodes, decode_context
    step.running, step.free = engine.running, engine.free
    return eventful


@_compiled
def _stamp(state: State, engine: Any, running: Any, end_s: float) -> None:
    for place in range(engine.running):
        request = state.requests[running[place]]
        if request.sampled_at == engine.step:
            if request.length == request.prompt + 1:
                request.first_s, request.first_among = end_s, engine.running
            if request.length == request.total:
                request.last_s, request.last_among = end_s, engine.running
                engine.ending += 1


@_compiled
def _retire(state: State, rules: Rules, engine: Any, running: Any) -> None:
    """Free the requests whose last step has ended."""
    kept = 0
    for place in range(engine.running):
        request = state.requests[running[place]]
        if request.length == request.total and request.sampled_at < engine.step - rules.ahead:
            _hash(state, rules, request, request.computed)
            _release(state, engine, request)
            _answered(state, engine, request)
        else:
            running[kept] = running[place]
            kept += 1
    engine.running = kept


@_compiled
def _answered(state: State, engine: Any, request: Any) -> None:
    engine.ending -= 1
    if request.then != NONE:
        state.turns[0] += 1
        state.turns[state.turns[0]] = request.then


@_compiled
def _route(state: State, rules: Rules, sent: int) -> int:
    """Ties go round in turn."""
    count = len(state.engines)
    chosen, least = sent % count, np.inf
    for turn in range(count if rules.router != ROUND_ROBIN else 0):
        engine = state.engines[(sent + turn) % count]
        score = float(engine.running + engine.waiting)
        if rules.router == VLLM_BALANCER:
            score += engine.waiting * 6 * max(0.0, 0.5 - engine.free / rules.blocks)
        if score < least:
            chosen, least = (sent + turn) % count, score
    return chosen


@_compiled
def _send(state: State, index: int, chosen: int, now_s: float) -> None:
    request, engine = state.requests[index], state.engines[chosen]
    request.engine, request.sent_s = chosen, now_s
    if engine.waiting:
        state.requests[engine.back].behind = index
    else:
        engine.front = index
    engine.back = index
    engine.waiting += 1
    engine.clock_s = max(engine.clock_s, now_s)


@_compiled
def run(state: State, rules: Rules, cost: Cost, firsts: int, due_s: Any, log: Any) -> int:
    """Send a request at each of `due_s` and serve them all. Returns the number of steps logged.

    The first `firsts` requests go in order; the rest are later turns, which go ahead of them.
    `log` takes the steps until it is full, and its last row is scratch.
    """
    sent = begun = followed = logged = 0
    now_s = 0.0
    while True:
        earliest, short = NONE, False
        for number in range(len(state.engines)):
            engine = state.engines[number]
            short |= engine.waiting < rules.backlog
            if (engine.running or engine.waiting) and (
                earliest == NONE or engine.clock_s < state.engines[earliest].clock_s
            ):
                earliest = number
        follows = followed < state.turns[0]
        if sent < len(due_s) and (follows or begun < firsts):
            due = earliest == NONE or due_s[sent] <= state.engines[earliest].clock_s
            if short if rules.backlog else due:
                followed, begun = followed + follows, begun + (not follows)
                index = state.turns[followed] if follows else begun - 1
                _send(state, index, _route(state, rules, sent), max(now_s, due_s[sent]))
                sent += 1
                continue
        if earliest == NONE:
            return logged
        engine, running, step = state.engines[earliest], state.running[earliest], log[logged]
        now_s = engine.clock_s
        if engine.ending:
            _retire(state, rules, engine, running)
        eventful = _schedule(state, rules, engine, running, step)
        start_s = max(engine.busy_until_s, now_s)
        engine.busy_until_s = start_s + (step_time_s(cost, step) if step.tokens else 0.0)
        if eventful:
            _stamp(state, engine, running, engine.busy_until_s)
        step.engine, step.end_s = earliest, engine.busy_until_s
        engine.clock_s = start_s if rules.ahead else engine.busy_until_s
        engine.step += 1
        if (step.tokens or step.preempted) and logged < len(log) - 1:
            logged += 1
