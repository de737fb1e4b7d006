"""ShareGPT holds text, so its lengths depend on the tokenizer."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from workloads.cache import cached, version_of
from workloads.records import json_records
from workloads.traces.rows import Rows
from workloads.traffic import Tokenizer

_USER, _MODEL = {"human", "user"}, {"gpt", "chatgpt", "assistant", "bard", "bing"}
_BATCH = 256


def holds_sharegpt(head: bytes) -> bool:
    return bool(re.search(rb'"conversations"\s*:\s*\[', head))


def read_sharegpt(path: Path, tokenizer: Tokenizer) -> Rows:
    """Each conversation's first question and its answer; no lengths where it has none."""

    def build(folder: Path) -> None:
        texts = _texts(path)
        lengths: list[int] = []
        while batch := list(islice(texts, _BATCH)):
            lengths += map(len, tokenizer.encode(batch))
        np.save(folder / "lengths.npy", np.array(lengths, dtype=np.int32).reshape(-1, 2))

    folder = cached("sharegpt", (version_of(path), tokenizer.fingerprint), build)
    prompts, outputs = np.load(folder / "lengths.npy").T
    return Rows(prompts, outputs)


def _texts(path: Path) -> Iterator[str]:
    for record in json_records(path):
        listed = record.get("conversations")
        turns: list[Any] = listed if isinstance(listed, list) else []
        said = [
            (str(turn.get("from")).lower(), str(turn.get("value") or ""))
            for turn in turns
            if isinstance(turn, dict)
        ]
        exchanges = (
            (question, answer)
            for (asker, question), (answerer, answer) in pairwise(said)
            if asker in _USER and answerer in _MODEL
        )
        yield from next(exchanges, ("", ""))
