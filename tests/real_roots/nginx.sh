#!/bin/bash
set -euo pipefail
mkdir -p /srv; echo served >/srv/index.html
cat >/etc/nginx/nginx.conf <<'END'
user www-data; worker_processes 2; pid /run/nginx.pid; error_log /dev/stderr;
events {}
http { log_format short '$request $status'; access_log /dev/stdout short; sendfile on; server { listen 80; listen [::]:80; root /srv; } }
END
nginx -g 'daemon off;' &
until exec 3<>/dev/tcp/localhost/80; do sleep 0.05; done 2>/dev/null
printf 'GET / HTTP/1.0\r\n\r\n' >&3
answer=$(tail -1 <&3)
nginx -s quit; wait $!
echo "$answer"
echo finished
