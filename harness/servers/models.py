"""A model's files, in a folder or on the Hugging Face hub."""

import contextlib
import os
from pathlib import Path

from workloads.errors import InputError

TOKENIZER_FILES = ("*token*", "chat_template*", "vocab*", "merges.txt")


def tokenizer_folder(model: str) -> Path:
    """Fetches the tokenizer's files if they are not here yet."""
    if folder := _local(model):
        return folder
    from huggingface_hub import snapshot_download

    if (folder := _in_hub_cache(model)) and any(folder.glob("tokenizer*")):
        return folder
    try:
        return Path(snapshot_download(model, allow_patterns=["config.json", *TOKENIZER_FILES]))
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise _refusal(model, error) from None


def check_access(model: str) -> None:
    """Raises InputError unless the model is here, or may be fetched. Fetches nothing."""
    if _local(model):
        return
    if (folder := _in_hub_cache(model)) and any(
        path.suffix in (".safetensors", ".bin", ".pt") for path in folder.iterdir()
    ):
        return
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(model, "config.json"))
    except Exception as error:
        raise _refusal(model, error) from None


def _local(model: str) -> Path | None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if os.path.exists(path := Path(os.path.expanduser(model))):
        return path
    if model.startswith(("/", ".", "~")):
        raise InputError(
            f"There is no folder {model} on this machine. Give a hub name or a folder: with "
            "--model to launch, or with --tokenizer for a server elsewhere."
        )
    return None


def _in_hub_cache(model: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        for name in ("tokenizer_config.json", "config.json"):
            if isinstance(found := try_to_load_from_cache(model, name), str):
                return Path(found).parent
    return None


def _refusal(model: str, error: BaseException) -> InputError:
    causes = [error, error.__cause__]
    statuses = {getattr(getattr(each, "response", None), "status_code", None) for each in causes}
    if statuses & {401, 403}:
        return InputError(
            f"The Hugging Face hub refuses {model}: it is gated, private or misspelt. Accept its "
            f"licence at huggingface.co/{model} and set HF_TOKEN, or give a local folder."
        )
    if 404 in statuses or isinstance(error, ValueError):
        return InputError(f"There is no model {model} on the Hugging Face hub. Check its name.")
    return InputError(
        f"{model} is not on this machine, and the Hugging Face hub cannot be reached. Give a local "
        "folder, or fetch it beforehand as docs/offline.md describes."
    )
