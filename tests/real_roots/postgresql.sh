#!/bin/bash
set -euo pipefail
install -d -o postgres -m 700 /data /run/postgresql
su postgres -c 'bash -e' <<'END'
cd /; PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
initdb --no-sync -D /data >/dev/null
pg_ctl -s -D /data -l /tmp/log start
psql -h localhost -Atqc 'create table t as select generate_series(1, 100000) n' -c checkpoint
psql -Atqc 'set parallel_setup_cost = 0; set min_parallel_table_scan_size = 0' -c 'select sum(n) from t'
pg_ctl -s -D /data stop
END
echo finished
