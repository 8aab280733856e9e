#!/usr/bin/env python3
"""Time single chats with and without speculation, on a model with real weights.

It starts one server for each configuration and asks them in turn, so that a busy machine slows all alike.
Each figure comes from each prompt's quickest run. Standard library only. Example:
speculation.py HuggingFaceTB/SmolLM2-360M-Instruct '{"method": "ngram", "num_speculative_tokens": 8}'
"""

import argparse
import uuid
from collections import Counter
from contextlib import ExitStack

from loopback import complete, metric, post, serving

CODE = '''def summarise(orders, tax_rate):
    """Return the total, the mean and the largest of the orders' prices."""
    prices = []
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        if order["discount"] > 0:
            price = price * (1 - order["discount"])
        prices.append(round(price * (1 + tax_rate), 2))
    if not prices:
        raise ValueError("there are no orders to summarise")
    total = sum(prices)
    return {"total": total, "mean": total / len(prices), "largest": max(prices)}'''

LETTER = """Dear Ms. Alvarez,

Thank you for your order of twelve oak chairs, which we recieved on Monday. Our workshop starts on them \
next week, and we expect to deliver them by the end of March. Each chair is finished by hand with two \
coats of oil, so the colour may vary a little from one to the next. If you want a darker finish, please \
tell us before Friday. Our driver will telephone you on the day before the delivery to agree on a time. \
The balance is due within thirty days of delivery, and can be paid by card or by bank transfer.

Yours sincerely,
Tom Becker"""

TASKS = {
    "copy and edit": [
        f"```python\n{CODE}\n```\nRepeat this function, with `tax_rate` renamed to `vat`.",
        f"{LETTER}\n\nRepeat this letter word for word, but fix the spelling of 'recieved'.",
    ],
    "open chat": [
        "Why is the sky blue?",
        "Tell me a story about a lighthouse keeper.",
        "What should I think about before adopting a dog?",
    ],
}

METRICS = {
    "seconds": "e2e_request_latency_seconds_sum",
    "decode_seconds": "request_decode_time_seconds_sum",
    "tokens": "generation_tokens_total",
    "drafted": "spec_decode_num_draft_tokens_total",
    "accepted": "spec_decode_num_accepted_tokens_total",
}


def metrics(port: int) -> dict[str, float]:
    return {key: metric(port, f"vllm:{name}") for key, name in METRICS.items()}


def chat(port: int, prompt: str, temperature: float) -> tuple[dict[str, float], str]:
    """Return what the request added to the metrics, and its answer."""
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": 160,
        "temperature": temperature,
        "seed": 0,
        "cache_salt": str(uuid.uuid4()),
    }
    before = metrics(port)
    answer = post(port, "/v1/chat/completions", body)["choices"][0]["message"]["content"]
    return {key: value - before[key] for key, value in metrics(port).items()}, answer


def compare(ports: list[int], prompts: list[str], runs: int, temperature: float) -> None:
    """Print a line for each server. The first two do not speculate."""
    totals: list[Counter[str]] = [Counter() for _ in ports]
    for prompt in prompts:
        rounds = [[chat(port, prompt, temperature) for port in ports] for _ in range(runs)]
        for total, results in zip(totals, zip(*rounds, strict=True), strict=True):
            added, answer = min(results, key=lambda result: result[0]["seconds"])
            total.update({**added, "same": answer == rounds[0][0][1]})

    def rates(total: Counter[str]) -> tuple[float, float]:
        return (total["tokens"] - len(prompts)) / total["decode_seconds"], total["tokens"] / total["seconds"]

    plain_decode, plain_whole = rates(totals[0])
    for index, total in enumerate(totals):
        decode, whole = rates(total)
        label = f"config {index - 1}" if index > 1 else "plain"
        print(
            f"  {label:8}: {total['tokens']:4.0f} tokens, {decode:6.1f} a second after the first "
            f"({decode / plain_decode:.2f}x), {whole:6.1f} in all ({whole / plain_whole:.2f}x), "
            f"{total['accepted']:.0f} of {total['drafted']:.0f} drafts accepted, "
            f"{total['same']} of {len(prompts)} answers the same",
            flush=True,
        )


def step_costs(ports: list[int], runs: int) -> None:
    """Print each server's time for a step. The answer is forced to repeat, so every step has drafts."""
    body = {"prompt": [100] * 128, "max_tokens": 400, "temperature": 0, "logit_bias": {"100": 100}}

    def step_ms(port: int) -> tuple[float, float]:
        before = metrics(port)
        complete(port, body)
        added = {key: value - before[key] for key, value in metrics(port).items()}
        steps = added["tokens"] - added["accepted"] - 1
        return 1e3 * added["decode_seconds"] / steps, added["drafted"] / steps

    costs = [min(step_ms(port) for _ in range(runs)) for port in ports]
    for ms, drafts in costs:
        print(f"{drafts:.1f} drafts a step: {ms:.3f} ms, {ms / costs[0][0]:.3f} plain steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("configs", nargs="+", metavar="JSON", help="values of --speculative-config")
    parser.add_argument("--ingot", default="target/release/ingot")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--cost", action="store_true", help="time steps on random weights instead")
    args = parser.parse_args()
    serve = [args.ingot, "serve", args.model, "--kv-cache-memory-bytes", "256M"]
    serve += ["--load-format", "dummy", "--max-model-len", "1024"] if args.cost else []
    # The second plain server shows the noise.
    commands = [serve, serve, *([*serve, "--speculative-config", config] for config in args.configs)]
    with ExitStack() as stack:
        ports = [stack.enter_context(serving(command)) for command in commands]
        if args.cost:
            return step_costs(ports, args.runs)
        for task, prompts in TASKS.items():
            print(task)
            compare(ports, prompts, args.runs, args.temperature)


if __name__ == "__main__":
    main()
