"""Stands in for Ryuk: when its client has gone, it removes the containers with the labels that it was told."""

import http.client
import json
import socket
from urllib.parse import quote


def call(method, path):
    connection = http.client.HTTPConnection("docker")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect("/var/run/docker.sock")
    connection.request(method, path)
    return connection.getresponse().read()


listener = socket.create_server(("", 8080))
print("reaper: Started!")
labels = []
while not labels:
    client, _ = listener.accept()
    try:
        for line in client.makefile():
            labels.append(line.strip().removeprefix("label="))
            client.sendall(b"ACK\n")
    except ConnectionError:
        pass
filters = quote(json.dumps({"label": labels}))
for container in json.loads(call("GET", f"/containers/json?all=1&filters={filters}")):
    call("DELETE", f"/containers/{container['Id']}?force=1&v=1")
