"""Choose a replica for each request."""

from analysis.run.schema import Router as Policy


class Router:
    def __init__(self, replicas: int, policy: Policy) -> None:
        self.outstanding = [0] * replicas
        self.unstarted = [0] * replicas
        self._by_load = policy == "least-outstanding"
        self._next = 0

    def choose(self) -> int:
        """Ties go round in turn too, or a light load would all fall on the first."""
        count, replica = len(self.outstanding), self._next
        if self._by_load:
            turn = ((replica + step) % count for step in range(count))
            replica = min(turn, key=self.outstanding.__getitem__)
        self._next = (replica + 1) % count
        self.outstanding[replica] += 1
        self.unstarted[replica] += 1
        return replica

    @property
    def backlog(self) -> int:
        """As if every replica had only the shortest queue, since none may be left to run dry."""
        return min(self.unstarted) * len(self.unstarted)
