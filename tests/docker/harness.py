"""harness.py COUNT: uses Docker's SDK as an evaluation harness does, with COUNT containers at once.

The first round must go without an error. In the second it twice asks on stdout for a fault, and
hears on stdin when that is over. Only a step that a fault has overlapped is repeated.
"""

import io
import os
import socket
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import docker

COUNT = int(sys.argv[1])
IMAGE = os.environ["BOX"]
JOB = "payload listen 0.0.0.0:80 sleep 600 & read code; exit $code"

# One for each task: a client closes its oldest pools even while another thread is about to use them.
clients = [docker.DockerClient(os.environ["DOCKER_HOST"], version="auto", num_pools=2) for _ in range(COUNT)]
together = threading.Barrier(COUNT, timeout=120)
# Odd while a fault is under way.
faults = 0


def fault(request):
    global faults
    faults += 1
    print(request, flush=True)
    input()
    faults += 1


def step(action):
    while True:
        before = faults
        try:
            return action()
        except Exception:
            if before == faults and before % 2 == 0:
                raise
            time.sleep(0.05)


def archive(name, text):
    packed, entry = io.BytesIO(), tarfile.TarInfo(name)
    entry.size = len(text)
    with tarfile.open(fileobj=packed, mode="w") as tar:
        tar.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def create(client, name):
    try:
        return client.containers.create(
            IMAGE,
            ["sh", "-c", JOB],
            name=name,
            network="tasks",
            ports={80: None},
            volumes=[f"{name}:/work"],
            mem_limit="64m",
            stdin_open=True,
            detach=True,
        )
    except docker.errors.APIError as error:
        assert error.status_code == 409 and faults > 0, error
        return client.containers.get(name)


def expect(container, script, code, stdout, stderr=None):
    def run():
        result = container.exec_run(["sh", "-c", script], demux=True)
        assert result == (code, (stdout, stderr)), (script, result)

    step(run)


def fetch(container, path):
    chunks, _ = container.get_archive(path)
    with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as tar:
        return tar.extractfile(os.path.basename(path)).read().decode()


def port_of(client, name):
    container = client.containers.get(name)
    assert "80/tcp" in container.ports, container.attrs["State"]
    return int(container.ports["80/tcp"][0]["HostPort"])


def task(number, faulty):
    client, name, patch = clients[number], f"task-{number}", f"patch {number}\n"
    container = step(lambda: create(client, name))
    if faulty and number == COUNT // 2:
        fault("kill the front")
    step(container.start)
    port = step(lambda: port_of(client, name))
    step(lambda: container.put_archive("/work", archive("patch", patch)))
    expect(container, "cat /work/patch", 0, patch.encode())
    if faulty and number == COUNT // 2:
        fault("kill an engine")
    expect(container, "tr a-z A-Z < /work/patch > /report; echo failed >&2; exit 3", 3, None, b"failed\n")
    expect(container, "until payload connect 127.0.0.1:80 2>/dev/null; do sleep 0.1; done", 0, b"hello\n")
    assert step(lambda: fetch(container, "/report")) == patch.upper()

    together.wait()
    assert step(lambda: client.containers.get(name).id) == container.id
    assert port_of(client, name) == port
    with socket.create_connection(("127.0.0.1", port)) as connection:
        assert connection.recv(10) == b"hello\n"
    expect(container, f"payload connect task-{(number + 1) % COUNT}:80", 0, b"hello\n")
    together.wait()
    if number % 2:
        finish(container, number)
    container.remove(force=True)
    volume = client.volumes.get(name)
    with open(volume.attrs["Mountpoint"] + "/patch") as kept:
        assert kept.read() == patch
    volume.remove()
    return port


def finish(container, code):
    with container.attach_socket(params={"stdin": 1, "stream": 1}) as stdin:
        os.write(stdin.fileno(), f"{code}\n".encode())
        assert container.wait()["StatusCode"] == code
    assert fetch(container, "/report") == f"PATCH {code}\n"


def run_task(number, faulty):
    try:
        return task(number, faulty)
    except threading.BrokenBarrierError:
        return None
    except Exception:
        together.abort()
        raise


client = docker.from_env()
client.images.pull(IMAGE)
network = client.networks.create("tasks")
for faulty in [False, True]:
    with ThreadPoolExecutor(COUNT) as pool:
        ports = set(pool.map(run_task, range(COUNT), [faulty] * COUNT))
    assert len(ports - {None}) == COUNT
    assert client.containers.list(all=True) == [] and client.volumes.list() == []
network.remove()
print("all right")
