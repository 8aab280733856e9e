#!/usr/bin/env python3
"""Print the perplexity that a server on this machine's loopback gives a text.

The text is scored in separate windows. By default it is the language reference that Python ships for `help`.
Standard library only. Example: perplexity.py --port 8000
"""

import argparse
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from loopback import complete, post


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--window", type=int, default=512, help="tokens")
    parser.add_argument("--windows", type=int, default=16)
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = post(args.port, "/tokenize", {"prompt": text})["tokens"][: args.window * args.windows]
    logprobs: list[float] = []
    for start in range(0, len(tokens), args.window):
        body = {"prompt": tokens[start : start + args.window], "echo": True, "logprobs": 0, "max_tokens": 0}
        logprobs += complete(args.port, body)["logprobs"]["token_logprobs"][1:]
    print(f"perplexity {math.exp(-statistics.fmean(logprobs)):.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
