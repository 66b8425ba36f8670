"""Lets SWE-ReX build its image, and runs a command in it."""

import asyncio
import sys

from swerex.deployment.docker import DockerDeployment
from swerex.runtime.abstract import Command


async def main():
    bind = ["-v", f"{sys.prefix}:{sys.prefix}:ro"]
    deployment = DockerDeployment(
        image="python:3.11.9-slim-bookworm", pull="never", python_standalone_dir="/root", docker_args=bind
    )
    await deployment.start()
    answer = await deployment.runtime.execute(Command(command=["readlink", "/usr/local/bin/swerex-remote"]))
    await deployment.stop()
    print(answer.stdout, end="")


asyncio.run(main())
