#!/bin/bash
set -euo pipefail
cd /tmp
cat >job.c <<'END'
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
static long down(long depth) { volatile char frame[100] = {1}; return depth ? down(depth - 1) + frame[0] : 0; }
static void *work(void *result) { *(long *)result = down(1000); return 0; }
int main(int count, char **words) {
    long result;
    pthread_t thread;
    pthread_create(&thread, 0, work, &result);
    pthread_join(thread, 0);
    printf("%ld %ld\n", result, down(atol(words[1])));
    for (int lost = 2; lost < count; lost++) words[lost] = malloc(7), words[lost] = 0;
}
END
gcc -pthread job.c -o job; ./job 10000
./job 10000000 || echo "overflow $?"
gcc -static -pthread job.c -o job; ./job 10
# The leak checker traces its own process.
gcc -no-pie -fsanitize=leak -pthread job.c -o job
{ ./job 10 leak leak leak || true; } 2>&1 | grep -o 'detected memory leaks'
ls
echo finished
