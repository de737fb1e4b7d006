"""Small requests to a server: discovery, scrapes and health. Token streams do not pass here."""

import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit, urlunsplit

import aiohttp
import msgspec

from workloads.errors import InputError

DEFAULT_KEY_VARIABLE = "VLLM_API_KEY"
_TIMEOUT_S = 10
_MAX_BODY_BYTES = 64 << 20


class Unreachable(Exception):
    """No HTTP answer came."""


def base_url(text: str) -> str:
    """The server's root, however it was pasted. Its secrets are refused without being repeated."""
    try:
        parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not parts.netloc.isascii() or " " in parts.netloc:
        raise InputError("--url is not an HTTP address. Write it as http://127.0.0.1:8000.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(
            "--url must not hold a password or a query, since it is saved with the run. "
            f"Put an API key in {DEFAULT_KEY_VARIABLE}."
        )
    path = parts.path.rstrip("/")
    for suffix in ("/completions", "/chat", "/v1"):
        path = path.removesuffix(suffix)
    return urlunsplit((parts.scheme, parts.netloc, path, "", ""))


def read_api_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key and variable != DEFAULT_KEY_VARIABLE:
        raise InputError(
            "The variable that --api-key-env names is not set. Export it, and give its name "
            "rather than the key."
        )
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds characters that no API key has. Set it again.")
    return key


@dataclass(frozen=True)
class Client:
    url: str
    session: aiohttp.ClientSession
    api_key: str = field(repr=False)

    async def fetch(self, path: str, body: object = None) -> tuple[int, bytes]:
        """GET, or POST if there is a body."""
        method = "GET" if body is None else "POST"
        try:
            request = self.session.request(
                method, self.url + path, json=body, allow_redirects=False
            )
            async with request as response:
                content = bytearray()
                async for piece in response.content.iter_any():
                    content += piece
                    if len(content) > _MAX_BODY_BYTES:
                        raise Unreachable(f"{path} is over {_MAX_BODY_BYTES >> 20} MiB")
                return response.status, bytes(content)
        except TimeoutError:
            raise Unreachable(f"no answer in {_TIMEOUT_S} s") from None
        except aiohttp.ClientError as error:
            raise Unreachable(self.redact(str(error))) from None

    async def optional(self, path: str, body: object = None) -> bytes | None:
        with contextlib.suppress(Unreachable):
            status, content = await self.fetch(path, body)
            if status == 200:
                return content
        return None

    async def optional_object(self, path: str, body: object = None) -> dict[str, Any]:
        """Empty if the server does not offer it."""
        try:
            return msgspec.json.decode(await self.optional(path, body) or b"{}", type=dict)
        except msgspec.DecodeError:
            return {}

    async def metrics_page(self) -> str:
        return (await self.optional("/metrics") or b"").decode(errors="replace")

    async def is_dead(self) -> bool:
        try:
            status, _ = await self.fetch("/health")
        except Unreachable:
            return True
        return status >= 500

    def redact(self, text: str) -> str:
        return text.replace(self.api_key, "[key]") if self.api_key else text


@contextlib.asynccontextmanager
async def connect(url: str, api_key: str) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
        connector=aiohttp.TCPConnector(force_close=True),
    ) as session:
        yield Client(url, session, api_key)
