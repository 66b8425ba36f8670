"""Builds the directory `context` with the SDK, pushes the image, and prints its id."""

import io

import docker

client = docker.from_env()
image, log = client.images.build(path="context", tag="127.0.0.1:5000/app:1", buildargs={"WORD": "given"}, rm=True)
assert "step\n" in [line.get("stream") for line in log]
assert image.history()[0]["CreatedBy"] == "CMD cat /seen"
try:
    client.images.build(fileobj=io.BytesIO(b"FROM 127.0.0.1:5000/app:1\nRUN exit 3"))
    raise AssertionError("it has not failed")
except docker.errors.BuildError as error:
    assert "exit code: 3" in error.msg, error

*_, last = client.images.push("127.0.0.1:5000/app", "1", stream=True, decode=True)
image.reload()
assert image.attrs["RepoDigests"] == ["127.0.0.1:5000/app@" + last["aux"]["Digest"]], last
print(image.id)
