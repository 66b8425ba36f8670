#!/usr/bin/env python3
"""A small scheduler on sortie's API: scheduler.py SOCKET SLOTS JOBS.jsonl

Runs each spec of the file, which must have an id, with at most SLOTS at once, and prints one line
for each result. It keeps no state of its own. Kill it or the server at any moment and run it again:
no job runs twice, and none is forgotten.
"""

import http.client
import json
import socket
import sys
import time


class Connection(http.client.HTTPConnection):
    def __init__(self, path):
        super().__init__("sortie")
        self.path = path

    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self.path)


class Refused(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


class Sortie:
    def __init__(self, path):
        self.path = path

    def send(self, method, route, body=None, read=json.load):
        """Repeats the request while the server is away or busy. A PUT is safe to repeat."""
        while True:
            connection = Connection(self.path)
            try:
                connection.request(method, route, body and json.dumps(body))
                response = connection.getresponse()
                if response.status < 400:
                    return read(response)
                if response.status not in (429, 503):
                    raise Refused(**json.load(response)["error"])
                time.sleep(int(response.getheader("Retry-After", 1)))
            except PermissionError:
                raise
            except (OSError, http.client.HTTPException):
                time.sleep(0.1)

    def cursor(self):
        return self.send("GET", "/v1/containers?limit=1")["cursor"]

    def events(self, cursor):
        """Every event after the cursor, across restarts. Some may come twice."""
        while True:
            stream = self.send("GET", f"/v1/events?since={cursor}", read=lambda stream: stream)
            try:
                for line in stream:
                    event = json.loads(line)
                    if "error" in event:
                        raise Refused(**event["error"])
                    cursor = event["cursor"]
                    yield event
            except (OSError, http.client.HTTPException, json.JSONDecodeError):
                pass


def schedule(sortie, slots, jobs):
    """Yields the final status of each job."""
    waiting, running = list(reversed(jobs)), {}
    events = sortie.events(sortie.cursor())
    while waiting or running:
        if waiting and len(running) < slots:
            job = waiting.pop()
            running[job["id"]] = job
            status = sortie.send("PUT", f"/v1/containers/{job['id']}", job)
        else:
            try:
                status = next(events)["status"]
            except Refused as refusal:
                if refusal.code != "cursor_expired":
                    raise
                # Ends may have been missed. Putting the jobs again gives their present status.
                events = sortie.events(sortie.cursor())
                waiting.extend(running.values())
                running.clear()
                continue
        if status["state"] == "finished" and running.pop(status["id"], None):
            yield status


def main(path, slots, file):
    with open(file, "rb") as lines:
        jobs = [json.loads(line) for line in lines if line.strip()]
    for status in schedule(Sortie(path), int(slots), jobs):
        print(status["id"], status["outcome"], status["exit_code"], flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except Refused as refusal:
        sys.exit(f"{refusal.code}: {refusal}")
