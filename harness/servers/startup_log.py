"""Explain from vLLM's log why it did not start."""

import re

_CURES = (
    (r"GatedRepo|gated repo", "Accept the model's licence on Hugging Face, and set HF_TOKEN."),
    (
        r"RepositoryNotFound|not a valid model identifier|Invalid repository ID|Repo id must",
        "Check --model: give a hub name, or a folder that holds a config.json.",
    ),
    (
        r"max seq len|max_model_len|max-model-len",
        "Lower --max-model-len, or give the KV cache more room.",
    ),
    (
        r"out of memory|Free memory on device|No available memory",
        "Free the GPU (see nvidia-smi), or lower --gpu-memory-utilization or --max-num-seqs.",
    ),
    (r"[Aa]ddress already in use", "Choose another --port."),
    (
        r"driver .*(too old|insufficient)|Failed to infer device type|libcuda",
        "This vLLM cannot use the GPU driver. Run `make setup-gpu`, or give --vllm-bin.",
    ),
    (r"unrecognized arguments|error: argument", "Check the flags against `vllm serve --help`."),
)
# The API server's last words only point back at the engine's.
_ECHO = re.compile(r"Engine core initialization failed|See root cause above|died unexpectedly")
_ERROR = re.compile(r"(?:\b\w*(?:Error|Exception)|\berror): .+|Value error, .+")


def explain(log: str) -> str:
    errors = [match[0] for match in _ERROR.finditer(log) if not _ECHO.search(match[0])]
    for pattern, cure in _CURES:
        if known := [error for error in errors if re.search(pattern, error)]:
            return f"{known[-1][:600].rstrip('. ')}. {cure}"
    last_words = errors or log.strip().splitlines() or ["it wrote nothing"]
    return f"{last_words[-1][:600].rstrip('. ')}."
