#!/bin/bash
set -euo pipefail
cat >/tmp/job.js <<'END'
const fs = require("fs"), os = require("os"), http = require("http"), { once } = require("events");
(async () => {
  const server = http.createServer((_, answer) => answer.end("served")).listen(80);
  console.log(await (await fetch("http://127.0.0.1")).text(), os.userInfo().username, Object.keys(os.networkInterfaces()));
  const worker = new (require("worker_threads").Worker)("require('worker_threads').parentPort.postMessage(7)", { eval: true });
  console.log(await once(worker, "message"), require("child_process").execSync("echo child").toString());
  const watcher = fs.watch("/etc");
  fs.copyFileSync("/etc/passwd", "/etc/copy");
  console.log(await once(watcher, "change"), process.constrainedMemory(), require("v8").getHeapStatistics().heap_size_limit < 1 << 30);
  process.exit();
})();
END
node /tmp/job.js
echo finished
