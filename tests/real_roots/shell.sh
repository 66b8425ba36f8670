#!/bin/bash
# What entrypoints and build scripts do.
set -euo pipefail
id -u; pwd; umask; echo "$HOME $PATH"
getent hosts localhost "$(cat /etc/hostname)" | wc -l
echo '192.0.2.1 added' >>/etc/hosts; getent hosts added
stat -c '%n %a %u:%g' /tmp /var/tmp /dev/shm /dev/{null,zero,full,urandom,tty} /etc/passwd /usr/bin/su
mkdir -p /srv/a/b /run/app; cd /srv
echo text >a/b/file; ln a/b/file hard; ln -s a soft; mkfifo fifo
chown -R 1000:1000 a; chmod 4755 hard; touch -d 2001-02-03 hard; mv a c; mv /usr/share/base-files /usr/share/moved
stat -c '%n %a %u:%g %h %F' hard soft fifo; date -r hard +%F
tar -c c | tar -C /tmp -x; stat -c %u /tmp/c/b/file
flock hard echo locked
cat <(echo substituted) /dev/stdin <<<here
chown nobody /dev/stdout
setpriv --reuid nobody --regid nogroup --clear-groups sh -c 'id -u >/dev/stdout; touch /etc/x 2>/dev/null || echo refused'
su -s /bin/sh -c 'id -un' nobody
chroot --userspec 7:7 / id -u
nice -n 5 nice; taskset -c 0 nproc
ulimit -s; ulimit -n 512; ulimit -n
sleep 60 & kill $!; wait $! || echo $?
ps -o user=,comm= -p $$
df / /tmp /dev/shm | wc -l
echo finished
