"""Starts and asks a server on this machine's loopback, for the scripts beside it. Standard library only."""

import json
import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any

HOST = "127.0.0.1"
TIMEOUT_S = 300


@contextmanager
def serving(command: list[str]) -> Iterator[int]:
    """Runs an `ingot serve` command on a free port, and yields that once it is ready."""
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            log = ""
            while not (port := re.search(r"listening on http://[\d.]+:(\d+)", log)):
                if not (line := process.stderr.readline()):
                    raise SystemExit(log)
                log += line
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield int(port[1])
        finally:
            process.terminate()


def call(port: int, path: str, body: dict[str, Any] | None = None) -> tuple[int, str]:
    """Returns the reply's status and text. With no body, it is a GET."""
    with closing(HTTPConnection(HOST, port, timeout=TIMEOUT_S)) as connection:
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def post(port: int, path: str, body: dict[str, Any]) -> Any:
    status, text = call(port, path, body)
    if status != 200:
        raise RuntimeError(f"{path} gave {status}: {text}")
    return json.loads(text)


def complete(port: int, body: dict[str, Any]) -> Any:
    """Returns the first choice."""
    return post(port, "/v1/completions", body)["choices"][0]


def metric(port: int, name: str, label: str = "") -> float:
    """The sum of the samples of this name whose lines contain `label`."""
    lines = call(port, "/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{") and label in line)
