#!/usr/bin/env python3
"""Time Ingot on the CPU, over HTTP, in turns with llama.cpp on the same weights and threads.

Each figure is the best of the rounds, in tokens a second. Both use every core that `taskset` allows.
The peer needs gguf and numpy. Example: cpu.py SNAPSHOT_FOLDER --llama-bench build/bin/llama-bench
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from loopback import post, serving


@dataclass(frozen=True)
class Case:
    """Either a prefill or a decode, after `cached` tokens."""

    prefill: int = 0
    decode: int = 0
    cached: int = 0
    requests: int = 1


CASES = {
    "decode-1": Case(decode=128),
    "decode-8": Case(decode=128, requests=8),
    "decode-32": Case(decode=32, requests=32),
    "decode-after-2048": Case(decode=64, cached=2048),
    "prefill-512": Case(prefill=512),
    "prefill-2048": Case(prefill=2048),
}
DEFAULT_CASES = ["decode-1", "decode-8", "prefill-512"]


def time_ingot(port: int, case: Case) -> float:
    def complete(prompt: list[int], tokens: int) -> None:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        if post(port, "/v1/completions", body)["usage"]["completion_tokens"] != tokens:
            raise SystemExit("a reply has the wrong length")

    length = case.cached + max(case.prefill, 1)
    prompts = [random.choices(range(10, 30000), k=length) for _ in range(case.requests)]
    for prompt in prompts if case.cached else []:
        complete(prompt[: case.cached], 1)
    with ThreadPoolExecutor(case.requests) as pool:
        start = time.perf_counter()
        list(pool.map(lambda prompt: complete(prompt, max(case.decode, 1)), prompts))
        return case.requests * (case.prefill + case.decode) / (time.perf_counter() - start)


def time_peer(llama_bench: Path, weights: Path, case: Case) -> float:
    """The faster of its two attention kernels."""
    threads = len(os.sched_getaffinity(0))
    flags = f"-t {threads} -p {case.prefill} -n {case.decode} -d {case.cached} -fa 0,1 -r 1 -o json"
    output = subprocess.check_output([str(llama_bench), "-m", str(weights), *flags.split()])
    return max(result["avg_ts"] for result in json.loads(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a checkpoint's folder")
    parser.add_argument("--llama-bench", type=Path, help="a native build; without it only Ingot is timed")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=DEFAULT_CASES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ingot", default="target/release/ingot")
    parser.add_argument("--dtype", default="auto", help="Ingot's; the peer always has bf16")
    args = parser.parse_args()

    serve = [args.ingot, "serve", str(args.model), "--device", "cpu", "--dtype", args.dtype]
    with tempfile.TemporaryDirectory() as folder, serving(serve) as port:
        weights = Path(folder, "model.gguf")
        if args.llama_bench:
            from to_gguf import convert

            convert(args.model, weights)
        print(f"{'case':<18}{'ingot':>10}{'llama.cpp':>12}{'ratio':>8}")
        for name in args.cases:
            case, ours, theirs = CASES[name], 0.0, 0.0
            for _ in range(args.rounds):
                ours = max(ours, time_ingot(port, case))
                # llama-bench runs one sequence at a time.
                if args.llama_bench and case.requests == 1:
                    theirs = max(theirs, time_peer(args.llama_bench, weights, case))
            comparison = f"{theirs:12.1f}{ours / theirs:8.2f}" if theirs else ""
            print(f"{name:<18}{ours:10.1f}{comparison}", flush=True)


if __name__ == "__main__":
    main()
