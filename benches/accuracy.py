#!/usr/bin/env python3
"""Check the logprobs of a server on this machine's loopback against transformers.

The same positions are scored in f32 and by unfused PyTorch at the server's precision. In each case the
server's mean error may be 1.5 times PyTorch's, and its worst error 3 times. A miss exits with status 1.
Needs torch, transformers, and memory for the model in f32 beside the server.
Example: accuracy.py /dev/shm/8b --port 8000
"""

import argparse
import math
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import loopback
import quantise
import torch
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig

TOP_TOKENS = 3
POSITIONS = 256  # the least that one case scores
MEAN_RATIO, WORST_RATIO = 1.5, 3.0
MIN_DECODE_STEPS = 64  # enough to cross a page, and for a whole batch to be running at once
BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Scored:
    """A sequence, and the server's logprobs by token id for what follows each of its last tokens."""

    tokens: list[int]
    logprobs: list[dict[int, float]]


class Server:
    def __init__(self, port: int, tokenizer: Tokenizer) -> None:
        self.port = port
        self.random = random.Random(0)
        self.ids = range(tokenizer.get_vocab_size())
        # The API names alternatives by their text, so those that read alike are left out.
        texts = [text.strip() for text in tokenizer.decode_batch([[token] for token in self.ids])]
        counts = Counter(texts)
        self.id_of = {text: token for token, text in enumerate(texts) if text and counts[text] == 1}

    def complete(self, prompt: list[int], echo: bool, max_tokens: int) -> Scored:
        """Scores the prompt if it is echoed, and otherwise the tokens that decode steps made."""
        body = {
            "prompt": prompt,
            "echo": echo,
            "max_tokens": max_tokens,
            "temperature": 0,
            "logprobs": TOP_TOKENS,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        choice = loopback.complete(self.port, body)
        tokens, logprobs = prompt + choice["token_ids"], choice["logprobs"]
        # A prompt's first token has no logprob, and a reply's comes from the prefill.
        count = min(len(logprobs["tokens"]) - 1, POSITIONS)
        columns = (tokens, logprobs["token_logprobs"], logprobs["top_logprobs"])
        rows = zip(*(column[-count:] for column in columns), strict=True)
        return Scored(tokens[:-1], [self.by_id(top) | {token: logprob} for token, logprob, top in rows])

    def by_id(self, top: dict[str, float]) -> dict[int, float]:
        return {self.id_of[text.strip()]: value for text, value in top.items() if text.strip() in self.id_of}

    def together(self, lengths: list[int], echo: bool, max_tokens: int) -> list[Scored]:
        prompts = [self.random.choices(self.ids, k=length) for length in lengths]
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.complete(prompt, echo, max_tokens), prompts))

    def prefill(self, lengths: list[int]) -> list[Scored]:
        return self.together(lengths, echo=True, max_tokens=0)

    def decode(self, lengths: list[int]) -> list[Scored]:
        steps = max(MIN_DECODE_STEPS, math.ceil(POSITIONS / len(lengths)))
        return self.together(lengths, echo=False, max_tokens=1 + steps)


def ask_server(server: Server, long: int, concurrencies: list[int]) -> dict[str, list[Scored]]:
    cases = {
        "prefill-short": server.prefill([9, 30, 67, 200]),
        "prefill-long": server.prefill([long]),
        "decode-long": server.decode([long, 40, 61]),
    }
    for count in concurrencies:
        cases[f"decode-{count}"] = server.decode([server.random.randrange(30, 64) for _ in range(count)])
    return cases


def pytorch_logprobs(model: Any, sequences: list[Scored]) -> torch.Tensor:
    """The model's logprobs for the tokens that the server reported, in the server's order."""
    results = []
    per_batch = max(1, BATCH_TOKENS // max(len(sequence.tokens) for sequence in sequences))
    for start in range(0, len(sequences), per_batch):
        batch = sequences[start : start + per_batch]
        # Attention is causal, so padding on the right needs no mask.
        tokens = pad_sequence([torch.tensor(sequence.tokens) for sequence in batch], batch_first=True)
        states = model.model(tokens.to(model.device), use_cache=False).last_hidden_state
        for sequence, hidden in zip(batch, states, strict=True):
            scored = hidden[: len(sequence.tokens)][-len(sequence.logprobs) :]
            entries = [(row, token) for row, top in enumerate(sequence.logprobs) for token in top]
            rows, columns = torch.tensor(entries).T
            results.append(model.lm_head(scored).float().log_softmax(-1)[rows, columns])
    return torch.cat(results).cpu()


def report(name: str, sequences: list[Scored], peer: torch.Tensor, exact: torch.Tensor) -> bool:
    """Prints one case, and says whether it is within the bounds."""
    rows = [top for sequence in sequences for top in sequence.logprobs]
    served = torch.tensor([logprob for top in rows for logprob in top.values()])
    error, peer_error = (served - exact).abs(), (peer - exact).abs()
    mean, worst = (error.mean() / peer_error.mean()).item(), (error.max() / peer_error.max()).item()
    passed = mean <= MEAN_RATIO and worst <= WORST_RATIO and len(rows) >= POSITIONS
    print(
        f"{name:14} {len(rows):5} positions  mean error {error.mean():.4f} = {mean:.2f} x PyTorch's  "
        f"worst {error.max():.4f} = {worst:.2f} x  {'ok' if passed else 'MISSED'}"
    )
    return passed


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the checkpoint that the server has loaded")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="the server's")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto", help="the server's")
    parser.add_argument("--long", type=int, default=3000, help="tokens in the longest prompt")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 5, 13, 27, 100])
    args = parser.parse_args()

    config = AutoConfig.from_pretrained(args.folder)
    long = min(args.long, config.max_position_embeddings - POSITIONS)
    server = Server(args.port, Tokenizer.from_file(str(args.folder / "tokenizer.json")))
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask_server, server, long, args.concurrency)
        model = quantise.load(args.folder, torch.float32)
        cases = asking.result()
    exact = {name: pytorch_logprobs(model, sequences) for name, sequences in cases.items()}
    del model
    model = quantise.load(args.folder, getattr(torch, args.dtype), args.kv_cache_dtype == "fp8")
    passed = [report(name, case, pytorch_logprobs(model, case), exact[name]) for name, case in cases.items()]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
