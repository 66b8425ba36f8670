"""with_redis.py IMAGE: what a test suite does with Testcontainers."""

import os
import sys

# Testcontainers takes a test that runs in a container for one whose Docker is elsewhere.
os.environ["TESTCONTAINERS_HOST_OVERRIDE"] = "127.0.0.1"
os.environ["TESTCONTAINERS_CONNECTION_MODE"] = "docker_host"

from testcontainers.redis import RedisContainer

with RedisContainer(sys.argv[1]) as container:
    client = container.get_client()
    client.set("key", "stored and read")
    assert client.save()
    assert container.exec(["ls", "/data"]).output == b"dump.rdb\nseed\n"
    assert b"Ready to accept connections" in container.get_logs()[0]
    print(client.get("key").decode())
