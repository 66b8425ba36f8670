#!/usr/bin/env python3
"""A judge on sortie's API: judge.py PROBLEM SUBMISSION...

Compiles each submission once, runs it against every test of the problem, and prints its verdict.
The server is that of SORTIE_DIR. The compilers are the host's, or those of the image JUDGE_IMAGE.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

Json = dict[str, Any]


@dataclass(frozen=True)
class Language:
    source: str
    compile: str
    # What the compiler leaves, as a pattern.
    program: str
    run: str


# Java and Python recurse only as deep as they are told to, whatever the limit on the stack.
DEEP_PYTHON = "import runpy, sys; sys.setrecursionlimit(10**7); runpy.run_path('main.pyc', {}, '__main__')"
LANGUAGES = {
    ".cpp": Language("main.cpp", "g++ -O2 -o main main.cpp", "main", "./main"),
    ".java": Language("Main.java", "javac Main.java", "*.class", "java -Xss256m -XX:+UseSerialGC Main"),
    ".py": Language("main.py", "python3 -m compileall -qb main.py", "main.pyc", f'python3 -c "{DEEP_PYTHON}"'),
}
VERDICTS = {
    "timed_out": "time_limit",
    "cpu_time_exceeded": "time_limit",
    "out_of_memory": "memory_limit",
    "output_exceeded": "output_limit",
    "disk_exceeded": "output_limit",
}


@dataclass(frozen=True)
class Result:
    verdict: str
    cpu_seconds: float = 0
    peak_rss_bytes: int = 0


class BlobMissingError(Exception):
    """The store has dropped a blob to make room."""


class ServerError(Exception):
    """The server has lost the job or its output, which says nothing about the submission."""


class Sortie:
    def __init__(self) -> None:
        socket = Path(os.environ.get("SORTIE_DIR", "/var/lib/sortie"), "sortie.sock")
        transport = httpx.HTTPTransport(uds=str(socket))
        self.http = httpx.Client(transport=transport, base_url="http://sortie", timeout=None)

    def post(self, route: str, body: bytes) -> Json:
        while (response := self.http.post(route, content=body)).status_code == 429:
            time.sleep(int(response.headers["Retry-After"]))
        answer: Json = response.json()
        if response.is_success:
            return answer
        error = answer["error"]
        if error["code"] == "blob_missing":
            raise BlobMissingError(error["message"])
        raise (ServerError if response.is_server_error else ValueError)(error["message"])

    def run(self, request: Json) -> Json:
        return self.post("/v1/run", json.dumps(request).encode())

    def upload(self, content: str) -> Json:
        return {"blob": self.post("/v1/blobs", content.encode())["blob"]}


def job(command: str, files: list[Json], seconds: float, memory: str) -> Json:
    return {
        "image": os.environ.get("JUDGE_IMAGE"),
        "command": ["sh", "-c", f"exec {command}"],
        "cwd": "/sandbox",
        "user": "65534:65534",
        "files": files,
        # The limit on wall time ends a program that sleeps or waits.
        "limits": {"cpu_time": seconds, "time": 3 * seconds + 2, "memory": memory, "pids": 256, "output": "1m"},
        "ulimits": {"stack": {"soft": memory, "hard": memory}},
    }


def failure(status: Json) -> str | None:
    if status["outcome"] in ("start_failed", "lost", "stopped") or (status["error"] or {}).get("stage") == "output":
        raise ServerError(f"sortie could not run it: {status['outcome']}, {status['error']}")
    return VERDICTS.get(status["outcome"], None if status["exit_code"] == 0 else "runtime_error")


def result(verdict: str | None, status: Json) -> Result:
    usage = status["usage"]
    return Result(verdict or "accepted", usage["cpu_seconds"], usage["peak_rss_bytes"] or 0)


def run_batch(sortie: Sortie, solution: Json, test: Json) -> Result:
    status = sortie.run(solution | {"stdin": sortie.upload(test["input"])})
    is_right = status["stdout"].get("text", "").split() == test["output"].split()
    return result(failure(status) or (None if is_right else "wrong_answer"), status)


def run_interactive(sortie: Sortie, solution: Json, test: Json, interactor: str) -> Result:
    files = [{"path": "interactor.py", "text": interactor}, {"path": "input", "text": test["input"]}]
    answer = sortie.run({
        "containers": {"solution": solution, "checker": job("python3 interactor.py", files, 10, "256m")},
        "pipes": [{"from": "solution", "to": "checker"}, {"from": "checker", "to": "solution"}],
    })  # fmt: skip
    status = answer["containers"]["solution"]
    own, rejected = failure(status), failure(answer["containers"]["checker"]) and "wrong_answer"
    # Whoever ends second may only be failing of the other's end.
    return result(own or rejected if answer["ended"][0] == "solution" else rejected or own, status)


def judge(sortie: Sortie, problem: Json, suffix: str, source: str) -> Result:
    """The verdict of the first test that fails, with the most time and memory of any."""
    if not (language := LANGUAGES.get(suffix)):
        raise ValueError(f"a submission's name ends in one of {', '.join(LANGUAGES)}")
    build = job(language.compile, [{"path": language.source, "text": source}], 30, "1g")
    built = sortie.run(build | {"collect": [{"path": language.program, "as": "blob", "optional": True}]})
    if failure(built):
        return Result("compile_error")
    files = [{"path": path, "executable": True} | blob for path, blob in built["collected"].items()]
    solution = job(language.run, files, float(problem["seconds"]), problem["memory"])

    def run(test: Json) -> Result:
        if "interactor" in problem:
            return run_interactive(sortie, solution, test, problem["interactor"])
        return run_batch(sortie, solution, test)

    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = list(pool.map(run, problem["tests"]))
    except BlobMissingError:
        return judge(sortie, problem, suffix, source)
    verdict = next((it.verdict for it in results if it.verdict != "accepted"), "accepted")
    return Result(verdict, max(it.cpu_seconds for it in results), max(it.peak_rss_bytes for it in results))


def load(folder: Path) -> Json:
    try:
        problem: Json = json.loads((folder / "problem.json").read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {folder}/problem.json: {error}")
    if (interactor := folder / "interactor.py").exists():
        problem["interactor"] = interactor.read_text("utf-8")
    return problem


def read(submission: Path) -> str:
    return submission.read_text("utf-8-sig", errors="replace")


def describe(submission: Path, it: Result) -> str:
    return f"{submission.name} {it.verdict} {it.cpu_seconds:.3f}s {it.peak_rss_bytes >> 20}MiB"


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    server, task = Sortie(), load(Path(sys.argv[1]))
    for file in map(Path, sys.argv[2:]):
        try:
            print(describe(file, judge(server, task, file.suffix, read(file))), flush=True)
        except httpx.TransportError as error:
            sys.exit(f"cannot reach sortie serve: {error}")
        except (OSError, ValueError, ServerError) as error:
            sys.exit(f"{file}: {error}")
