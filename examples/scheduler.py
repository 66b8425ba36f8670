#!/usr/bin/env python3
"""A small scheduler on sortie's API: scheduler.py SOCKET SLOTS JOBS.jsonl

Runs each spec of the file, which must have an id, with at most SLOTS at once, and prints one line
for each result. It keeps no state of its own. Kill it or the server at any moment and run it again:
no job runs twice, and none is forgotten.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import httpx

Json = dict[str, Any]


class RefusedError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Sortie:
    def __init__(self, socket: str) -> None:
        if os.path.exists(socket) and not os.access(socket, os.W_OK):
            raise PermissionError(f"{socket} is not open to this user")
        transport = httpx.HTTPTransport(uds=socket)
        self.http = httpx.Client(transport=transport, base_url="http://sortie", timeout=None)

    def send(self, method: str, route: str, body: Json | None = None, stream: bool = False) -> httpx.Response:
        """Repeats the request while the server is away or busy. A PUT is safe to repeat."""
        while True:
            try:
                response = self.http.send(self.http.build_request(method, route, json=body), stream=stream)
                if response.is_success:
                    return response
                error = json.loads(response.read())["error"]
                if response.status_code not in (429, 503):
                    raise RefusedError(error["code"], error["message"])
                time.sleep(int(response.headers.get("Retry-After", 1)))
            except httpx.TransportError:
                time.sleep(0.1)

    def cursor(self) -> str:
        return str(self.send("GET", "/v1/containers?limit=1").json()["cursor"])

    def events(self, cursor: str) -> Iterator[Json]:
        """Every event after the cursor, across restarts. Some may come twice."""
        while True:
            stream = self.send("GET", f"/v1/events?since={cursor}", stream=True)
            with closing(stream), suppress(httpx.TransportError):
                rest = b""
                for piece in stream.iter_bytes():
                    # Not iter_lines, which also breaks at characters that JSON leaves in strings.
                    *lines, rest = (rest + piece).split(b"\n")
                    for event in map(json.loads, lines):
                        if "error" in event:
                            raise RefusedError(event["error"]["code"], event["error"]["message"])
                        cursor = event["cursor"]
                        yield event


def schedule(sortie: Sortie, slots: int, jobs: list[Json]) -> Iterator[Json]:
    """Yields the final status of each job."""
    waiting = list(reversed(jobs))
    running: dict[str, Json] = {}
    events = sortie.events(sortie.cursor())
    while waiting or running:
        if waiting and len(running) < slots:
            job = waiting.pop()
            running[job["id"]] = job
            status = sortie.send("PUT", f"/v1/containers/{job['id']}", job).json()
        else:
            try:
                status = next(events)["status"]
            except RefusedError as refusal:
                if refusal.code != "cursor_expired":
                    raise
                # Ends may have been missed. Putting the jobs again gives their present status.
                events = sortie.events(sortie.cursor())
                waiting.extend(running.values())
                running.clear()
                continue
        if status["state"] == "finished" and running.pop(status["id"], None):
            yield status


def main(socket: str, slots: str, file: str) -> None:
    jobs = [json.loads(line) for line in Path(file).read_bytes().splitlines() if line.strip()]
    for status in schedule(Sortie(socket), int(slots), jobs):
        print(status["id"], status["outcome"], status["exit_code"], flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except RefusedError as refusal:
        sys.exit(f"{refusal.code}: {refusal}")
