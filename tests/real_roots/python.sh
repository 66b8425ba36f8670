#!/bin/bash
set -euo pipefail
python3 -m venv --without-pip /opt/venv
cat >/tmp/job.py <<'END'
import asyncio, fcntl, getpass, mmap, multiprocessing, os, pty, socket, sqlite3, ssl, subprocess, tempfile
from multiprocessing import shared_memory

async def echo():
    async def serve(reader, writer):
        writer.write(await reader.readline())
    await asyncio.start_server(serve, socket.gethostname(), 80)
    reader, writer = await asyncio.open_connection(socket.gethostname(), 80)
    writer.write(b"ping\n")
    return await reader.readline()

if __name__ == "__main__":
    for method in ["fork", "spawn", "forkserver"]:
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(pool.map(abs, [-1, -2]))
    shared_memory.SharedMemory(create=True, size=1 << 20).unlink()
    print(asyncio.run(echo()), getpass.getuser(), os.ttyname(pty.openpty()[1]), len(os.getrandom(8)))
    with tempfile.TemporaryFile() as file:
        os.posix_fallocate(file.fileno(), 0, 4096)
        fcntl.lockf(file, fcntl.LOCK_EX)
        mmap.mmap(file.fileno(), 0).write(b"mapped")
        os.setxattr(file.fileno(), "user.note", b"kept")
        print(file.read(6), os.getxattr(file.fileno(), "user.note"))
    print(sqlite3.connect("/var/db").execute("pragma journal_mode=wal").fetchone())
    print(subprocess.check_output(["id", "-u"], user=7), ssl.create_default_context().verify_mode)
END
/opt/venv/bin/python /tmp/job.py
echo finished
