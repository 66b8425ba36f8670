#!/bin/bash
set -euo pipefail
cat >/tmp/Job.java <<'END'
class Job {
    public static void main(String[] words) throws Exception {
        var live = new byte[40][1 << 20];
        for (int round = 0; round < 2000; round++) live[round % 40] = new byte[1 << 20];
        var runtime = Runtime.getRuntime();
        System.out.println((runtime.maxMemory() >> 20) + " MiB, " + runtime.availableProcessors() + " processors");
        System.out.println(java.net.InetAddress.getLocalHost().isLoopbackAddress() + " " + System.getProperty("user.home"));
        System.out.println(new ProcessBuilder("true").start().waitFor());
    }
}
END
java /tmp/Job.java
echo finished
