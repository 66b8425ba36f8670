name: built
description: An action that is a Dockerfile
runs:
  using: docker
  image: Dockerfile
