"""A scriptable HTTP server on loopback, for faults that a real vLLM cannot be made to show."""

import asyncio
import contextlib
import json
import threading
import time

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def event(payload):
    return b"data: %b\n\n" % json.dumps(payload, separators=(",", ":")).encode()


def token(text=" a", finish=None):
    return event({"choices": [{"index": 0, "text": text, "finish_reason": finish}]})


def ending(prompt_tokens, output_tokens):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
    return event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def reply(status, body):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)


class FakeServer:
    """Set attributes to change its behaviour; replace `generate` or `metrics` for more."""

    def __init__(self, tls=None, port=0):
        self.hangs_up, self.scrape_s = True, 0
        self.model, self.max_model_len, self.key = "fake", 4096, None
        self.ttft_s, self.gap_s, self.idle_close_s = 0.01, 0.002, None
        self.bodies, self.arrivals, self.reply_elsewhere = [], [], 404
        self.open = self.peak_open = self.generated = self.others_running = 0
        self._loop = asyncio.new_event_loop()
        start = asyncio.start_server(self._serve, "127.0.0.1", port, ssl=tls, backlog=4096)
        self._listener = self._loop.run_until_complete(start)
        port = self._listener.sockets[0].getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

    def close(self):
        async def stop():
            self._listener.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def metrics(self):
        running = self.open + self.others_running
        page = f"vllm:num_requests_running {running}\nvllm:num_requests_waiting 0\n"
        return reply(200, f"{page}vllm:generation_tokens_total {self.generated}\n".encode())

    async def generate(self, body, writer):
        await self.stream(body, writer, body["max_tokens"])

    async def stream(self, body, writer, tokens):
        writer.write(HEAD)
        await asyncio.sleep(self.ttft_s)
        for index in range(1, tokens + 1):
            self.generated += 1
            writer.write(chunk(token(finish="length" if index == tokens else None)))
            await asyncio.sleep(self.gap_s if index < tokens else 0)
        # A chat template of 7 tokens, and a token for each word.
        prompt = body.get("prompt") or [0] * 7 + body["messages"][0]["content"].split()
        writer.write(chunk(ending(len(prompt), tokens)) + chunk(b""))

    async def _serve(self, reader, writer):
        quiet = (OSError, asyncio.IncompleteReadError, asyncio.CancelledError)
        with contextlib.suppress(*quiet), contextlib.closing(writer):
            while True:
                head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), self.idle_close_s)
                first, *lines = head.decode().strip().split("\r\n")
                headers = {k.lower(): v for k, v in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                await self._route(first.split()[1], headers, body, writer)
                if self.hangs_up and headers.get("connection") == "close":
                    return

    async def _route(self, path, headers, body, writer):
        if (
            path.startswith("/v1")
            and self.key
            and headers.get("authorization") != f"Bearer {self.key}"
        ):
            writer.write(reply(401, {"error": "Unauthorized"}))
        elif path == "/v1/models":
            card = {"id": self.model, "max_model_len": self.max_model_len}
            writer.write(reply(200, {"data": [card]}))
        elif path == "/metrics":
            await asyncio.sleep(self.scrape_s)
            writer.write(self.metrics())
        elif path.endswith("/completions"):
            self.arrivals.append(time.monotonic())
            self.bodies.append(json.loads(body))
            self.open += 1
            self.peak_open = max(self.peak_open, self.open)
            try:
                await self.generate(self.bodies[-1], writer)
            finally:
                self.open -= 1
        else:
            writer.write(reply(200 if path == "/health" else self.reply_elsewhere, b""))
