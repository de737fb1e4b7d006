"""Open a WORKLOAD argument with no server."""

from workloads.spec import open_source
from workloads.traffic import Room


def fitted(argument, tokenizer=None, **room):
    return open_source(str(argument)).fit(Room(tokenizer=lambda: tokenizer, **room))


def load_workload(argument):
    return fitted(argument).workload
