"""A closed-loop HTTP load on a loopback port, light enough that the server is what is measured."""

import asyncio
import json
import re
import time

import numpy as np
import uvloop

KEY = "a-key-for-benchmarks"


async def _post(reader, writer, path, body):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    writer.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
    headers = await reader.readuntil(b"\r\n\r\n")
    answer = await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers)[1]))
    assert headers.startswith(b"HTTP/1.1 200"), answer
    return json.loads(answer)


async def _run(port, users, seconds, connections, writes):
    end, latencies, feedback = time.perf_counter() + seconds, [], []

    async def ask():
        streams, rng = await asyncio.open_connection("127.0.0.1", port), np.random.default_rng()
        while (started := time.perf_counter()) < end:
            user_id = f"u{rng.integers(users)}"
            answer = await _post(*streams, "/v1/recommend", {"user_id": user_id})
            latencies.append(time.perf_counter() - started)
            assert not answer["fallbacks"], answer
            feedback.append(
                {"user_id": user_id, "item_id": answer["items"][0]["item_id"], "request_id": answer["request_id"]}
            )

    async def write():
        """Ten times a second, a click on every fifth item served since."""
        streams = await asyncio.open_connection("127.0.0.1", port)
        while writes and time.perf_counter() < end:
            await asyncio.sleep(0.1)
            clicks = [event | {"kind": "click", "dwell_s": 30} for event in feedback[::5]]
            feedback.clear()
            await _post(*streams, "/v1/events", clicks)

    await asyncio.gather(write(), *(ask() for _ in range(connections)))
    median, p99 = np.percentile(latencies, [50, 99]) * 1e3
    return {"requests_per_s": round(len(latencies) / seconds), "median_ms": round(median, 2), "p99_ms": round(p99, 2)}


def measure(port, users, seconds, connections=4, writes=False):
    return uvloop.run(_run(port, users, seconds, connections, writes))
