"""LongBench v2 as a workload."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from workloads import tables
from workloads.errors import InputError
from workloads.lengths import MAX_TOKENS
from workloads.longbench.prepare import Entry, prepared
from workloads.longbench.rows import HUB_NAME
from workloads.model import Drawn, Listed, Mix, Origin, Workload
from workloads.presets import LONGBENCH
from workloads.traffic import Documents, Room, Sketch, Source, Traffic

# With no server to fit, prompts are cut for Llama 3.1's window.
USUAL_WINDOW = 131_072
_OUTPUT_TOKENS, _REASONED_OUTPUT_TOKENS = 128, 1024
_SHORTEST_CUT = 256
_SKETCHED_PROMPT = 65_536
_ONE_IN = 5


def holds_longbench(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() == ".parquet":
        return path.is_file() or any(path.glob("**/dataset_info.json"))
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.search(rb'"(choice_A|context)"\s*:\s*"', head := file.read(1 << 20))) and (
            b'"question"' in head or len(head) == 1 << 20
        )


@dataclass(frozen=True)
class LongBench:
    # None is the hub.
    path: Path | None
    lengths: Sequence[str]
    domains: Sequence[str]
    max_prompt: int
    output_tokens: int
    natural: bool
    reasoned: bool
    # Whether predictions get 80% of the rows, and the measurement the rest.
    split: bool

    @classmethod
    def from_settings(cls, settings: tables.Table, folder: Path) -> Self:
        tables.allow(
            settings,
            *("file", "length", "domain", "max_prompt", "output", "max_output", "cot", "split"),
        )
        path = folder / os.path.expanduser(str(settings["file"])) if "file" in settings else None
        if path and not path.exists():
            raise InputError(f"Cannot read {path}: there is no such file. Check the path.")
        reasoned = tables.choice(settings, "cot", "false", "true") == "true"
        usual_output = _REASONED_OUTPUT_TOKENS if reasoned else _OUTPUT_TOKENS
        return cls(
            path,
            _words(settings.get("length", "")),
            _words(settings.get("domain", "")),
            tables.whole(settings, "max_prompt", MAX_TOKENS, MAX_TOKENS),
            tables.whole(settings, "max_output", usual_output, MAX_TOKENS),
            tables.choice(settings, "output", "forced", "natural") == "natural",
            reasoned,
            tables.choice(settings, "split", "true", "false") == "true",
        )

    @property
    def name(self) -> str:
        """Only the hub's own rows go by LongBench's name."""
        return self.path.name if self.path else LONGBENCH

    def sketch(self) -> Source:
        longest = min(self.max_prompt, _SKETCHED_PROMPT)
        each = Drawn(f"{longest // 2}..{longest}", str(self.output_tokens))
        return Sketch(Workload(self.name, (Mix((each,)),)))

    def fit(self, room: Room) -> Traffic:
        unbounded = min(room.tokens, self.max_prompt) == MAX_TOKENS
        window = USUAL_WINDOW if unbounded else room.tokens
        limit = min(self.max_prompt, window - self.output_tokens)
        if limit < _SHORTEST_CUT:
            raise InputError(
                f"That leaves {max(limit, 0)} tokens for a LongBench prompt, too few for its "
                "question. Raise max_prompt or the server's --max-model-len."
            )
        entries, file = prepared(
            self.path, room.tokenizer(), limit, reasoned=self.reasoned, chat=room.chat
        )
        chosen = self._filtered(entries)

        def mix(rows: Sequence[int]) -> Mix:
            prompts = tuple(entries[index].tokens for index in rows)
            return Mix((Listed(prompts, (self.output_tokens,) * len(rows), documents=tuple(rows)),))

        estimate, test = None, chosen
        if self.split:
            if len(chosen) < 2 * _ONE_IN:
                raise InputError(
                    f"{len(chosen)} rows are too few to split 80/20. Widen the filters, or add "
                    ",split=false to the workload."
                )
            test = _held_out(sorted(chosen, key=lambda index: entries[index].tokens))
            estimate = mix(sorted({*chosen} - {*test}))
        origin = Origin(
            kind="longbench",
            source=self.path.name if self.path else HUB_NAME,
            rows=len(entries),
            used=len(chosen),
            cut=sum(entries[index].cut for index in chosen),
            cut_to=limit,
            test_rows=len(test) if estimate else None,
        )
        workload = Workload(self.name, (mix(test),), origin, estimate, self.natural)
        offsets = np.cumsum([0, *(entry.size for entry in entries)])
        return Traffic(workload, documents=Documents(file, offsets))

    def _filtered(self, entries: Sequence[Entry]) -> list[int]:
        chosen = set(range(len(entries)))
        for field, words in (("length", self.lengths), ("domain", self.domains)):
            values = [getattr(entry, field) for entry in entries]
            matches = [{i for i, v in enumerate(values) if word in _plain(v)} for word in words]
            if not all(matches):
                raise InputError(
                    f"No row has that {field}. Give part of one of: {', '.join(sorted({*values}))}."
                )
            chosen &= set().union(*matches) if words else chosen
        if not chosen:
            raise InputError(f"No row of {self.name} passes the filters. Widen them.")
        return sorted(chosen)


def _plain(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _words(setting: object) -> list[str]:
    parts = setting if isinstance(setting, list) else str(setting).split("+")
    return list(filter(None, (_plain(str(part)) for part in parts)))


def _held_out(by_length: Sequence[int]) -> list[int]:
    """One row at random from every five of like length, so that both parts are of one kind."""
    generator = np.random.default_rng(0)
    groups = np.array_split(np.array(by_length), round(len(by_length) / _ONE_IN))
    return sorted(int(generator.choice(group)) for group in groups)
