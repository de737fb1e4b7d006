"""Write large traces of random requests, in three formats."""

from pathlib import Path

import numpy as np

_BLOCK = 1_000_000
# Name: the header, and a row.
_FORMATS = {
    "trace-azure-2024.csv": ("TIMESTAMP,ContextTokens,GeneratedTokens\n", "{1}+00:00,{2},{3}\n"),
    "trace-burstgpt.csv": (
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n",
        "{0:.0f},ChatGPT,{2},{3},0,API log\n",
    ),
    "trace-openai.jsonl": (
        "",
        '{{"created": {0:.0f}, "usage": {{"prompt_tokens": {2}, "completion_tokens": {3}}}}}\n',
    ),
}


def write_traces(folder: Path, rows: int) -> None:
    generator = np.random.default_rng(0)
    for start in range(0, rows, _BLOCK):
        count = min(_BLOCK, rows - start)
        times_s = 1.7e9 + (start + np.arange(count) + generator.normal(0, 2, count)) / 20
        dates = (str(each).replace("T", " ") for each in (times_s * 1e6).astype("datetime64[us]"))
        lengths = (generator.lognormal(mean, 1, count).astype(int) + 1 for mean in (7, 4))
        cells = list(
            zip(times_s.tolist(), dates, *(each.tolist() for each in lengths), strict=True)
        )
        for name, (header, row) in _FORMATS.items():
            with (folder / name).open("a") as file:
                file.write(header * (not start) + "".join(row.format(*each) for each in cells))
