"""Write the folder of a long run at a steady rate, from random numbers."""

from pathlib import Path

import numpy as np

from analysis.run.schema import (
    Capacity,
    ClientRow,
    Load,
    RequestRow,
    Run,
    Server,
    ServerRow,
    Settings,
    Stage,
)
from analysis.run.writer import RunWriter
from workloads.model import Drawn, Mix, Workload

_BLOCK, _RATE, _STEP_S, _ENGINES = 10_000, 100.0, 0.02, 8


def write_run(folder: Path, requests: int) -> None:
    capacity = Capacity(engines=_ENGINES, kv_tokens=131_000, token_budget=2048)
    run = Run(
        verb="run",
        command=("python", "scripts/generate_run.py"),
        started="2027-01-01T00:00:00+00:00",
        versions={"kvgauge": "generated"},
        settings=Settings(),
        workloads=(Workload("generated", (Mix((Drawn("10..1600", "1..255"),)),)),),
        server=Server(url="http://generated", model="m", capacity=capacity, has_metrics=True),
        stages=[Stage(purpose="load", load=Load(rate=_RATE), workload=0, ending="done")],
        complete=True,
    )
    folder.mkdir()
    writer, random = RunWriter(folder, run), np.random.default_rng(0)
    due = np.sort(random.uniform(0, requests / _RATE, requests))
    first = due + random.lognormal(-2, 0.4, requests)
    prompts, outputs = random.integers(10, 1601, requests), random.integers(1, 256, requests)
    for start in range(0, requests, _BLOCK):
        part = slice(start, start + _BLOCK)
        elapsed = np.cumsum(random.gamma(50, _STEP_S / 50, outputs[part].sum()))
        ends = np.cumsum(outputs[part])
        times = elapsed + np.repeat(first[part] - elapsed[ends - outputs[part]], outputs[part])
        columns = due[part], first[part], times[ends - 1], prompts[part], outputs[part]
        cells = zip(*(each.round(6).tolist() for each in columns), strict=True)
        rows = [
            RequestRow(start + i, "ok", d, d, f, z, z, p, o, p, o, o, "")
            for i, (d, f, z, p, o) in enumerate(cells)
        ]
        writer.append_requests(0, rows, times.tobytes())
    client, server = [], []
    prompted, made = np.cumsum(prompts).tolist(), np.cumsum(outputs).tolist()
    for tick in range(int(10 * due[-1])):
        sent = int(np.searchsorted(due, time_s := tick / 10))
        counts = sent, min(sent, 270), min(sent, 14), 0, max(sent - 270, 0), 0
        client.append(ClientRow(time_s, *counts, prompted[sent], made[sent], 0, 0, time_s / 10))
        work = prompted[sent] / _ENGINES, made[sent] / _ENGINES
        for engine in range(_ENGINES * (tick % 10 == 0)):
            server.append(ServerRow(time_s, engine, 0, 32, 0.3, 0, time_s / _STEP_S, 0, 0, *work))
    writer.append("client", 0, client)
    writer.append("server", 0, server)
