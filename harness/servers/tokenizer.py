"""The served model's tokenizer, loaded only when something is not in the cache."""

import hashlib
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec

from harness.servers.models import TOKENIZER_FILES, tokenizer_folder
from workloads.cache import cached
from workloads.errors import InputError

SAMPLE = "The 3 tokenizers agree, naïvely, on 12,345.\n\tdef f(x): return 数据"


class ModelTokenizer:
    def __init__(self, model: str) -> None:
        self._model, self._folder = model, tokenizer_folder(model)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for pattern in TOKENIZER_FILES:
            for path in sorted(self._folder.glob(pattern)):
                digest.update(path.read_bytes() if path.is_file() else b"")
        return digest.hexdigest()

    @cached_property
    def _loaded(self) -> Any:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        try:
            from transformers import AutoTokenizer
        except ImportError:
            raise InputError(
                "Workloads of real text need the `datasets` extra. Run "
                "`pip install 'kvgauge[datasets]'` or, in a checkout, `make setup-gpu`."
            ) from None
        try:
            loaded = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
            loaded.backend_tokenizer.no_truncation()
            loaded.backend_tokenizer.no_padding()
        except Exception as error:  # The Rust library raises a bare Exception.
            raise InputError(
                f"Cannot load the tokenizer of {self._model} ({str(error)[:200]}). Name a model or "
                "folder that has a tokenizer.json with --tokenizer."
            ) from None
        return loaded

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        backend = self._loaded.backend_tokenizer
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._loaded.backend_tokenizer.decode(tokens, skip_special_tokens=False))

    def as_chat(self, message: str) -> str:
        if not self._loaded.chat_template:
            raise InputError(
                f"{self._model} has no chat template, and LongBench's prompt is a chat message. "
                "Serve the model's instruct version, or name that with --tokenizer."
            )
        messages = [{"role": "user", "content": message}]
        return str(
            self._loaded.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )

    def sample_tokens(self) -> list[int]:
        """The tokens of SAMPLE, to compare with a server's."""
        folder = cached(
            "tokenizer",
            (self.fingerprint, SAMPLE),
            lambda new: (new / "sample.json").write_bytes(
                msgspec.json.encode(self.encode([SAMPLE])[0])
            ),
        )
        return msgspec.json.decode((folder / "sample.json").read_bytes(), type=list[int])
