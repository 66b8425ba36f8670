"""Runs Airflow's DockerOperator without a scheduler."""

import os

from airflow.providers.docker.exceptions import DockerContainerFailedException
from airflow.providers.docker.operators.docker import DockerOperator


def run(script):
    task = DockerOperator(
        task_id="task",
        image="deb:12",
        command=["sh", "-c", script],
        docker_url=os.environ["DOCKER_HOST"],
        auto_remove="force",
        mem_limit="64m",
    )
    try:
        return task.execute({})
    except DockerContainerFailedException:
        return "failed"


print(run("touch $AIRFLOW_TMP_DIR/f && expr 6 '*' 7"), run("exit 3"), sep="\n")
