"""Choose a replica for each request."""

import math
from collections import deque

from analysis.run.schema import Pools
from analysis.run.schema import Router as Policy


class Router:
    def __init__(
        self, replicas: int, policy: Policy, pools: Pools | None = None, first: int = 0
    ) -> None:
        self.outstanding = [0] * replicas
        self.unstarted = [0] * replicas
        self._by_load = policy == "least-outstanding"
        edge = pools.short if pools else replicas
        self._upto = pools.upto if pools else math.inf
        # Each with its next in turn first.
        self._pools = deque(range(edge)), deque(range(edge, replicas))
        for turn in self._pools:
            turn.rotate(-first)

    def choose(self, prompt: int) -> int:
        """Ties go round in turn too, or a light load would all fall on the first."""
        turn = self._pools[prompt > self._upto]
        replica = min(turn, key=self.outstanding.__getitem__) if self._by_load else turn[0]
        turn.rotate(-1 - turn.index(replica))
        self.outstanding[replica] += 1
        self.unstarted[replica] += 1
        return replica

    @property
    def backlog(self) -> int:
        """As if every replica had only the shortest queue, since none may be left to run dry."""
        if self._pools[1]:  # One pool fills first, and sets the pace of both.
            return sum(self.unstarted)
        return min(self.unstarted) * len(self.unstarted)
