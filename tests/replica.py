"""Starts `ingot serve` on loopback, for the Python tests. INGOT names another binary than the checkout's."""

import os
import subprocess
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parent.parent
KEY = "secret"
FLAGS = f"--port 0 --device cpu --kv-cache-memory-bytes 64M --served-model-name tiny --api-key {KEY}"


@dataclass
class Replica:
    process: subprocess.Popen[str]
    url: str

    def metrics(self) -> dict[str, Metric]:
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            return {family.name: family for family in text_string_to_metric_families(reply.read().decode())}


@contextmanager
def serving(*flags: str) -> Iterator[Replica]:
    binary = os.environ.get("INGOT", str(ROOT / "target/debug/ingot"))
    command = [binary, "serve", str(ROOT / "tests/fixtures/tiny-qwen3"), *FLAGS.split(), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            url = next(line.split()[-1] for line in process.stderr if "listening on" in line)
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield Replica(process, url)
        finally:
            process.terminate()
