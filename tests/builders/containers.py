"""Testcontainers for Python builds an image, and runs it."""

from testcontainers.core.container import DockerContainer
from testcontainers.core.image import DockerImage

with DockerImage(path="image") as image, DockerContainer(str(image), command="sleep 600") as container:
    print(container.exec("cat /built").output.decode(), end="")
