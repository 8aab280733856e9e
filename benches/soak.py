#!/usr/bin/env python3
"""Send a server on this machine's loopback a mix of good, bad and abandoned requests, then check its health.

Start the server with a KV cache of 8 to 32 pages, so that requests preempt each other. At the end the pool
must be idle, memory flat (with --pid), and the good requests' logprobs right. With --checkpoint those are
held to accuracy.py's bounds, which needs torch. Otherwise the server must be in f32, and scores them again
alone. A miss exits with status 1.
Example: soak.py --port 8000 --seconds 120 --pid 1234 --checkpoint /dev/shm/1b
"""

import argparse
import json
import random
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loopback import HOST, TIMEOUT_S, call, complete, metric

CLIENTS = 16
ROUNDS = 3  # the first warms the allocator up
TOKENS = range(10, 300)
SHARED_PREFIXES = [random.Random(seed).choices(TOKENS, k=130) for seed in range(3)]
MEMORY_GROWTH_KB = 8192
F32_TOLERANCE = 2e-3
CHECKED_REQUESTS = 64

FEATURES: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 50},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"logit_bias": {"20": 5}, "min_tokens": 2, "ignore_eos": False},
    {"allowed_token_ids": list(TOKENS)},
    {"prompt_logprobs": 1},
    {"n": 2, "stop": ["e", "77"]},
    {"structured_outputs": {"regex": "[ a-z0-9]+"}},
]
MISTAKES: list[dict[str, Any]] = [
    {"prompt": [2**31]},
    {"prompt": ""},
    {"max_tokens": 10**12},
    {"n": 10**6},
    {"top_p": "high"},
    {"structured_outputs": {"regex": "("}},
]


@dataclass(frozen=True)
class Survivor:
    """A prompt with its completion, and the logprob of each token of the completion."""

    tokens: list[int]
    logprobs: list[float]


def abandon(port: int, body: dict[str, Any], rng: random.Random) -> None:
    """Leaves halfway through sending, while waiting, or after reading a little."""
    content = json.dumps(body | {"stream": rng.random() < 0.7}).encode()
    request = (
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(content) + content
    )
    with socket.create_connection((HOST, port), TIMEOUT_S) as connection:
        connection.sendall(request[: rng.randrange(len(request))] if rng.random() < 0.2 else request)
        time.sleep(rng.random() * 0.05)


def one_request(port: int, rng: random.Random) -> Survivor | None:
    prompt = rng.choice(SHARED_PREFIXES)[: rng.randrange(131)] + rng.choices(TOKENS, k=rng.randrange(1, 60))
    body = {"prompt": prompt, "max_tokens": rng.randrange(2, 70), "ignore_eos": True} | rng.choice(FEATURES)
    match rng.choices(["good", "bad", "abandoned"], weights=[5, 2, 3])[0]:
        case "bad":
            status, text = call(port, "/v1/completions", body | rng.choice(MISTAKES))
            if status != 400:
                raise RuntimeError(f"a bad request got {status}: {text}")
        case "abandoned":
            abandon(port, body, rng)
        case _:
            choice = complete(port, body | {"logprobs": 0, "return_token_ids": True})
            return Survivor(prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"])
    return None


def one_round(port: int, seed: int, requests: int, seconds: float) -> list[Survivor]:
    deadline = time.monotonic() + seconds

    def client(index: int) -> list[Survivor | None]:
        rng = random.Random(seed * CLIENTS + index)
        results: list[Survivor | None] = []
        while len(results) < requests // CLIENTS and time.monotonic() < deadline:
            results.append(one_request(port, rng))
        return results

    with ThreadPoolExecutor(CLIENTS) as pool:
        return [survivor for results in pool.map(client, range(CLIENTS)) for survivor in results if survivor]


def becomes_idle(port: int) -> bool:
    gauges = ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]
    for _ in range(300):
        if not any(metric(port, name) for name in gauges):
            return True
        time.sleep(0.1)
    return False


def resident_kb(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS"))


def agree_when_scored_alone(port: int, survivors: list[Survivor]) -> bool:
    worst = 0.0
    for survivor in survivors:
        choice = complete(port, {"prompt": survivor.tokens, "echo": True, "max_tokens": 0, "logprobs": 0})
        alone = choice["logprobs"]["token_logprobs"][-len(survivor.logprobs) :]
        worst = max(worst, *(abs(a - b) for a, b in zip(alone, survivor.logprobs, strict=True)))
    print(f"worst logprob difference {worst:.1e}")
    return worst <= F32_TOLERANCE


def agree_with_transformers(folder: Path, dtype: str, survivors: list[Survivor]) -> bool:
    import accuracy
    import quantise
    import torch

    scored = []
    for survivor in survivors:
        pairs = zip(survivor.tokens[-len(survivor.logprobs) :], survivor.logprobs, strict=True)
        scored.append(accuracy.Scored(survivor.tokens[:-1], [{token: logprob} for token, logprob in pairs]))
    with torch.no_grad():
        types = (torch.float32, getattr(torch, dtype))
        exact, peer = (accuracy.pytorch_logprobs(quantise.load(folder, each), scored) for each in types)
        return accuracy.report("survivors", scored, peer, exact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=120)
    length.add_argument("--requests", type=int)
    parser.add_argument("--pid", type=int, help="the server's, to watch its memory (Linux only)")
    parser.add_argument("--checkpoint", type=Path, help="the folder that the server has loaded")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="the server's")
    args = parser.parse_args()

    requests, seconds = (args.requests, float("inf")) if args.requests else (sys.maxsize, args.seconds)
    survivors, memory, checks = [], [], {}
    for index in range(ROUNDS):
        survivors += one_round(args.port, index, requests // ROUNDS, seconds / ROUNDS)
        checks[f"the pool is idle after round {index + 1}"] = becomes_idle(args.port)
        if args.pid and sys.platform == "linux":
            memory.append(resident_kb(args.pid))

    preempted = metric(args.port, "vllm:num_preemptions_total")
    aborted = metric(args.port, "vllm:request_success_total", "abort")
    print(f"{len(survivors)} good, {aborted:.0f} aborted, {preempted:.0f} preemptions, resident kB {memory}")
    checks["requests were preempted and aborted"] = preempted > 0 and aborted > 0
    checks["the server is healthy"] = call(args.port, "/health_generate")[0] == 200
    if memory:
        checks["memory is flat"] = memory[-1] - memory[0] <= MEMORY_GROWTH_KB
    sample = survivors[:: max(1, len(survivors) // CHECKED_REQUESTS)]
    checks["the logprobs are right"] = (
        agree_with_transformers(args.checkpoint, args.dtype, sample)
        if args.checkpoint
        else agree_when_scored_alone(args.port, sample)
    )
    for name, passed in checks.items():
        print(f"{'ok    ' if passed else 'MISSED'} {name}")
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
