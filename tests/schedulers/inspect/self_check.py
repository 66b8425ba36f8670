"""Runs the checks that Inspect AI has for any sandbox, and prints how many pass."""

import asyncio
import traceback

from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment as Docker

TASK, CONFIG = "check", "compose.yaml"


async def main():
    checks = [check for name, check in vars(self_check).items() if name.startswith("test_")]
    await Docker.task_init(TASK, CONFIG)
    sandboxes = await Docker.sample_init(TASK, CONFIG, {})
    passed = 0
    for check in checks:
        try:
            await check(sandboxes["default"])
            passed += 1
        except Exception:
            print(traceback.format_exc()[-2000:])
    await Docker.sample_cleanup(TASK, CONFIG, sandboxes, False)
    await Docker.task_cleanup(TASK, CONFIG, True)
    print(f"{passed} of {len(checks)}")


asyncio.run(main())
