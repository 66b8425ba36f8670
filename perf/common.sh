# shellcheck shell=bash
# What the scripts in this folder share. Each is `NAME LOADGEN-ARGUMENTS...`, and says in its
# opening comment what it does. Settings: LOADGEN (target/profiling/loadgen), PERF_OUT (target/perf).
set -euo pipefail

repo=$(realpath "$(dirname "$0")/..")
name=$(basename "$0")
loadgen=${LOADGEN:-$repo/target/profiling/loadgen}
out=${PERF_OUT:-$repo/target/perf}

die() { echo "$name: $*" >&2; exit 2; }

if [[ $# == 0 || $1 == -* ]]; then
  sed -n '2,/^[^#]/s/^# \?//p' "$0" | grep -v shellcheck >&2
  exit 2
fi
((EUID == 0)) || die "needs root"
[[ -x $loadgen ]] || die "there is no $loadgen: run cargo build --profile profiling --workspace, or set LOADGEN"
hash perf 2>/dev/null || die "needs perf, from the package linux-perf"
hash jq 2>/dev/null || die "needs jq"

# perf mounts tracefs wherever it finds none, and leaves it there.
[[ -v PERF_UNSHARED ]] || PERF_UNSHARED=1 exec unshare --mount "$0" "$@"

mkdir -p "$out"
tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT

# The command to profile. Without a warm-up every launch that perf sees is also counted.
# A script that can tell the warm-up apart sets `warmup` first.
# shellcheck disable=SC2034
load=("$repo/scripts/arena" --v1 "$loadgen" "$1" --warmup "${warmup:-0}" --out "$tmp/run" "${@:2}")

launches() { jq '[.trials[].launches] | add' "$tmp/run/results.json"; }

needs_inferno() {
  hash inferno-flamegraph inferno-collapse-perf 2>/dev/null || die "needs inferno: cargo install inferno"
}

has_tracepoint() {
  [[ -v tracepoints ]] || tracepoints=$(perf list --raw-dump tracepoint)
  [[ $tracepoints == *"$1"* ]]
}

needs_tracepoint() { has_tracepoint "$1" || die "this kernel has no tracepoint $1"; }

# draw TITLE UNIT PALETTE: makes NAME.svg of NAME.folded, and prints the heaviest programs.
draw() {
  inferno-flamegraph --title "$1" --countname "$2" --colors "$3" --minwidth 0.05 \
    <"$out/$name.folded" >"$out/$name.svg"
  printf '\n%s per launch, by program\n' "$2"
  awk -F';' -v launches="$(launches)" '{ n = split($0, words, " "); sum[$1] += words[n] }
    END { for (program in sum) printf "%12.1f  %s\n", sum[program] / launches, program }' \
    "$out/$name.folded" | sort -rn | sed -n 1,12p
  printf '\nwrote %s and %s\n' "$out/$name.svg" "$out/$name.folded"
}
