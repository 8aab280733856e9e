#!/usr/bin/env python3
"""Put the real `vllm-router` in front of two replicas on loopback, and stop one of them under load.

Run it from a built checkout: `python tests/router.py`.
"""

import itertools
import signal
import socket
import string
import subprocess
import sys
import threading
import time
import unittest
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import openai
from replica import KEY, Replica, serving

# docs/deployment.md explains these.
ROUTER_FLAGS = "--policy cache_aware --cb-failure-threshold 3 --health-check-interval-secs 5"
# On a busy machine, the router would stop waiting for a prompt's tokens, and route without them.
TEST_FLAGS = "--prefix-preparation-timeout-ms 60000 --worker-startup-check-interval 1 --log-level error"
CLIENTS = 8
REPLY_TOKENS = 32
PREFIX_TOKENS = 256
PATIENCE_SECONDS = 120


@dataclass
class Outcome:
    sent: float
    error: Exception | None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def total(replica: Replica, metric: str) -> float:
    return sum(sample.value for sample in replica.metrics()[f"vllm:{metric}"].samples)


class Router(unittest.TestCase):
    def setUp(self) -> None:
        self.replicas = [self.enterContext(serving()) for _ in range(2)]
        port = free_port()
        flags = f"{ROUTER_FLAGS} {TEST_FLAGS} --port {port} --prometheus-port {free_port()}".split()
        urls = [replica.url for replica in self.replicas]
        command = [sys.executable, "-m", "vllm_router.launch_router", *flags, "--worker-urls", *urls]
        router = self.enterContext(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        self.addCleanup(router.kill)
        self.client = self.enterContext(
            openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE_SECONDS
            )
        )
        self.wait_until(lambda: router.poll() is not None or self.lists_the_model())

    def lists_the_model(self) -> bool:
        try:
            return [model.id for model in self.client.models.list()] == ["tiny"]
        except openai.APIConnectionError:
            return False

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            self.assertLess(time.monotonic(), deadline, "gave up waiting")
            time.sleep(0.01)

    def ask(self, topic: int, turn: int) -> None:
        """Checks that a whole reply comes. A topic's prompts share a prefix, and every other turn streams."""
        content = string.ascii_letters[topic] * PREFIX_TOKENS + f" {turn}"
        request: dict[str, Any] = {
            "model": "tiny",
            "messages": [{"role": "user", "content": content}],
            "max_tokens": REPLY_TOKENS,
            "extra_body": {"ignore_eos": True},
        }
        create = self.client.chat.completions.create
        if turn % 2:
            *_, reply = create(**request, stream=True, stream_options={"include_usage": True})
        else:
            reply = create(**request)
        self.assertEqual(reply.usage and reply.usage.completion_tokens, REPLY_TOKENS)

    def stop_one_under_load(self, how: signal.Signals) -> tuple[list[Outcome], float]:
        """Returns what became of each request, and when the replica had gone."""
        outcomes: list[Outcome] = []
        done = threading.Event()

        def converse(topic: int) -> None:
            for turn in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                outcome = Outcome(time.monotonic(), None)
                try:
                    self.ask(topic, turn)
                except Exception as error:
                    outcome.error = error
                outcomes.append(outcome)

        with ThreadPoolExecutor(CLIENTS) as clients:
            try:
                clients.map(converse, range(CLIENTS))
                self.wait_until(lambda: len(outcomes) >= 2 * CLIENTS)
                stopped = max(self.replicas, key=lambda replica: total(replica, "request_success"))
                self.wait_until(lambda: total(stopped, "num_requests_running") > 0)
                stopped.process.send_signal(how)
                status = stopped.process.wait(PATIENCE_SECONDS)
                gone = time.monotonic()
                self.wait_until(lambda: sum(outcome.sent > gone for outcome in outcomes) >= 5 * CLIENTS)
            finally:
                done.set()
        self.assertEqual(status, 0 if how == signal.SIGTERM else -how)
        return outcomes, gone

    def test_a_prefix_goes_to_the_replica_that_has_it(self) -> None:
        # With an odd number of topics, taking turns would send each to both replicas.
        topics, turns = 25, 2
        for turn, topic in itertools.product(range(turns), range(topics)):
            self.ask(topic, turn)
        hits = [total(replica, "prefix_cache_hits") for replica in self.replicas]
        self.assertEqual(sum(hits), topics * (turns - 1) * PREFIX_TOKENS)
        self.assertGreater(min(hits), 0)

    def test_no_request_fails_when_a_replica_drains(self) -> None:
        outcomes, _ = self.stop_one_under_load(signal.SIGTERM)
        self.assertEqual([outcome.error for outcome in outcomes if outcome.error], [])

    def test_no_later_request_fails_when_a_replica_is_killed(self) -> None:
        outcomes, gone = self.stop_one_under_load(signal.SIGKILL)
        self.assertEqual([outcome.error for outcome in outcomes if outcome.error and outcome.sent > gone], [])


if __name__ == "__main__":
    unittest.main()
