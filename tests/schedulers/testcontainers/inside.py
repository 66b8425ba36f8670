"""A test suite's use of Testcontainers in a CI job. It leaves its container for the reaper to remove."""

import os
from urllib.request import urlopen

from testcontainers.core.container import DockerContainer
from testcontainers.core.wait_strategies import PortWaitStrategy

server = DockerContainer("deb:12").with_command("python -m http.server 8000").with_exposed_ports(8000)
server.waiting_for(PortWaitStrategy(8000)).start()
print(urlopen(f"http://{server.get_container_host_ip()}:{server.get_exposed_port(8000)}/").status, flush=True)
os._exit(0)
