"""An evaluation whose sandbox has only a Dockerfile."""

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox


@solver
def read():
    async def solve(state, generate):
        state.metadata["seen"] = (await sandbox().exec(["cat", "/built"])).stdout
        return state

    return solve


task = Task([Sample("read it")], solver=read(), sandbox=("docker", "image/Dockerfile"))
[log] = eval(task, model="mockllm/model", display="none")
assert log.status == "success", log.error
print(log.samples[0].metadata["seen"], end="")
