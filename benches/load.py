#!/usr/bin/env python3
"""Time an OpenAI-compatible server on this machine's loopback with fixed workloads.

Time every server with this one client, so that the figures compare directly.
Prompts are fresh random token ids, or with --text as many tokens of English words;
every reply must stream exactly the tokens asked for.
Standard library only. Example: load.py --port 8000 decode-1 burst
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import re
import statistics
import time
import urllib.request
from dataclasses import dataclass, field
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

HOST = "127.0.0.1"
TIMEOUT_S = 300
TEXT = re.compile(rb'"text": ?"[^"]')  # an event without text is no token
WORDS = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values()))


@dataclass(frozen=True)
class Workload:
    requests: int
    concurrency: int
    prompt: int
    output: int
    shared_prefix: int = 0
    sampling: dict = field(default_factory=lambda: {"temperature": 0})


WORKLOADS = {
    "decode-1": Workload(3, 1, 128, 256),
    "decode-8": Workload(8, 8, 128, 256),
    "decode-32": Workload(32, 32, 128, 256),
    "decode-128": Workload(128, 128, 128, 256),
    "sampled-32": Workload(32, 32, 128, 256, sampling={"temperature": 0.8, "top_p": 0.95}),
    "prefill-256": Workload(9, 1, 256, 1),
    "prefill-1024": Workload(9, 1, 1024, 1),
    "long-8192": Workload(3, 1, 8192, 64),
    "prefix-64": Workload(256, 64, 128, 128, shared_prefix=4096),
    "burst": Workload(1000, 1000, 1024, 128),
}
WARM_UP = [Workload(16, 16, 128, 8), Workload(4, 4, 1024, 8, sampling={"temperature": 0.8, "top_p": 0.95})]


@dataclass
class Timing:
    sent: float
    arrivals: list[float]


async def complete(port: int, body: bytes, output: int) -> Timing:
    timing, reply = Timing(time.monotonic(), []), b""
    reader, writer = await asyncio.open_connection(HOST, port)
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    )
    while data := await reader.read(1 << 16):
        if TEXT.search(data):
            timing.arrivals.append(time.monotonic())
        reply = reply[-2048:] + data
    writer.close()
    timing.arrivals = timing.arrivals or [time.monotonic()]
    if b'"completion_tokens":%d,' % output not in reply.replace(b" ", b"").replace(b"}", b","):
        raise RuntimeError(f"expected {output} tokens; the reply ended with {reply[-400:]!r}")
    return timing


def run_lanes(port: int, lanes: list[list[bytes]], output: int, start: float) -> list[Timing]:
    async def lane(bodies: list[bytes]) -> list[Timing]:
        await asyncio.sleep(start - time.monotonic())
        return [await complete(port, body, output) for body in bodies]

    async def together() -> list[list[Timing]]:
        return await asyncio.wait_for(asyncio.gather(*map(lane, lanes)), TIMEOUT_S)

    return [timing for timings in asyncio.run(together()) for timing in timings]


def post(port: int, route: str, **fields: object) -> dict:
    body, headers = json.dumps(fields).encode(), {"Content-Type": "application/json"}
    with urllib.request.urlopen(
        urllib.request.Request(f"http://{HOST}:{port}/{route}", body, headers)
    ) as reply:
        return json.load(reply)


def english(port: int, model: str, count: int) -> str:
    """Words drawn from Python's help topics, cut to `count` of the server's tokens."""
    text = " ".join(random.choices(WORDS, k=count))
    tokens = post(port, "tokenize", model=model, prompt=text, add_special_tokens=False)["tokens"]
    return post(port, "detokenize", model=model, tokens=tokens[:count])["prompt"]


def run(port: int, model: str, work: Workload, as_text: bool = False) -> dict[str, float]:
    def tokens(count: int) -> Any:
        return english(port, model, count) if as_text else random.choices(range(10, 30000), k=count)

    prefix = tokens(work.shared_prefix)
    bodies = [
        json.dumps(
            {
                "model": model,
                "prompt": prefix + tokens(work.prompt),
                "max_tokens": work.output,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
                **work.sampling,
            }
        ).encode()
        for _ in range(work.requests)
    ]
    lanes = [bodies[index :: work.concurrency] for index in range(work.concurrency)]
    workers = min(work.concurrency, max(1, (os.cpu_count() or 2) // 2))
    with multiprocessing.Pool(workers) as pool:
        start = time.monotonic() + 0.2
        jobs = [(port, lanes[index::workers], work.output, start) for index in range(workers)]
        timings = [timing for part in pool.starmap(run_lanes, jobs, chunksize=1) for timing in part]

    seconds = max(t.arrivals[-1] for t in timings) - min(t.sent for t in timings)
    waits = sorted(t.arrivals[0] - t.sent for t in timings)
    figures = {
        "seconds": seconds,
        "output_tok_s": work.requests * work.output / seconds,
        "ttft_ms": 1e3 * statistics.median(waits),
        "p99_ttft_ms": 1e3 * waits[len(waits) * 99 // 100],
    }
    if work.output > 1:
        streamed = statistics.median(t.arrivals[-1] - t.arrivals[0] for t in timings)
        gaps = sorted(b - a for t in timings for a, b in pairwise(t.arrivals)) or [0.0]
        figures |= {
            "tpot_ms": 1e3 * streamed / (work.output - 1),
            "p99_gap_ms": 1e3 * gaps[len(gaps) * 99 // 100],
            "max_gap_ms": 1e3 * gaps[-1],
            # Well above 1, the server is bunching tokens and tpot_ms flatters it.
            "tokens_per_read": work.requests * work.output / sum(len(t.arrivals) for t in timings),
        }
    return {name: round(value, 3) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--text", action="store_true", help="send prompts as text")
    args = parser.parse_args()

    with urllib.request.urlopen(f"http://{HOST}:{args.port}/v1/models") as reply:
        model = json.load(reply)["data"][0]["id"]
    for work in WARM_UP:
        run(args.port, model, work)
    for name in args.workloads or WORKLOADS:
        print(json.dumps({"workload": name, **run(args.port, model, WORKLOADS[name], args.text)}), flush=True)


if __name__ == "__main__":
    main()
