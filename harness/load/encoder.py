"""The bytes of a request."""

from urllib.parse import quote, urlsplit

import msgspec

from harness.load.job import Target
from workloads.prompts import Prompts

STREAM_FIELDS = {
    "stream": True,
    "stream_options": {"include_usage": True},
    "ignore_eos": True,
    # Or an end-of-text token would arrive as empty text, and go untimed.
    "skip_special_tokens": False,
}


class Encoder:
    def __init__(self, target: Target, longest: int, engine: int | None = None) -> None:
        self._chat = target.settings.endpoint == "chat"
        self._template_tokens = target.template_tokens
        separator = " " if self._chat else ","
        self._prompts = Prompts([(separator + p).encode() for p in target.pieces], longest)
        url = urlsplit(target.url)
        path = quote(url.path, "/%") + ("/v1/chat/completions" if self._chat else "/v1/completions")
        headers = [f"POST {path} HTTP/1.1", f"Host: {url.netloc}", "Content-Type: application/json"]
        if target.api_key:
            headers.append(f"Authorization: Bearer {target.api_key}")
        if engine is not None:
            headers.append(f"X-data-parallel-rank: {engine}")
        self._head = "\r\n".join([*headers, "Content-Length: "]).encode()
        fields = {"model": target.model, "temperature": target.settings.temperature}
        self._fields = msgspec.json.encode(fields | STREAM_FIELDS)[:-1]

    def sendable(self, prompt_tokens: int) -> int:
        """The nearest length that can be sent: a chat prompt holds its template and a word."""
        return max(prompt_tokens, self._template_tokens + 1)

    def encode(self, prompt_tokens: int, output_tokens: int) -> bytes:
        if self._chat:
            # A fixed first word: without a space before it, a word may be several tokens.
            words = self._prompts.make(prompt_tokens - self._template_tokens - 1)
            tail = b'"messages":[{"role":"user","content":"the%b"}]' % words
        else:
            tail = b'"prompt":[%b]' % self._prompts.make(prompt_tokens)[1:]
        body = b'%b,"max_tokens":%d,%b}' % (self._fields, output_tokens, tail)
        return b"%b%d\r\n\r\n%b" % (self._head, len(body), body)
