"""Open a WORKLOAD argument with the options that bear on it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workloads.errors import InputError
from workloads.lengths import MAX_TOKENS
from workloads.presets import LONGBENCH
from workloads.spec import open_source
from workloads.traffic import Room, Source, Tokenizer, Traffic


def source(argument: str, given: Mapping[str, Any], folder: Path = Path()) -> Source:
    extra = {"window": given["window"]} if given.get("window") else {}
    if given.get("longbench") and argument.split(",")[0].strip().lower() == LONGBENCH:
        extra["file"] = Path(given["longbench"]).absolute()
    return open_source(argument, folder, **extra)


def fitted(argument: str, given: Mapping[str, Any], longest: int | None) -> Traffic:
    """For a verb that has no server to ask."""
    chosen = source(argument, given)

    def tokenizer() -> Tokenizer:
        from harness.servers.tokenizer import ModelTokenizer

        if not given["tokenizer"]:
            raise InputError(
                f"{chosen.name} is text, so its lengths depend on the model. Name one with --model."
            )
        return ModelTokenizer(given["tokenizer"])

    # Only `workload` reports a trace's span, and so must understand its times.
    if "window" in given and (question := getattr(chosen, "time_question", "")):
        raise InputError(question)
    chat = given.get("endpoint") == "chat"
    return chosen.fit(Room(tokens=longest or MAX_TOKENS, chat=chat, tokenizer=tokenizer))
