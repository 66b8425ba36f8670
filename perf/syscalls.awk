# Counts the events that `perf script` prints for perf/syscalls, by the case in whose load they fall.
#
# Prints "CASE THREAD CALL PER-LAUNCH", and writes "CASE CALLS INODES SWITCHES FAULTS" to the file
# `totals`, both with tabs. The file `names` has lines of "CALL NUMBER", and the file `trials` has
# lines of "CASE LAUNCHES BEGAN ENDED". `loadgen` is the name of that program.

BEGIN {
  while ((getline line <names) > 0) {
    split(line, words, " ")
    call_name[words[2]] = words[1]
  }
  while ((getline line <trials) > 0) {
    split(line, words, "\t")
    trial_count++
    case_of[trial_count] = words[1]
    began[trial_count] = words[3] + 0
    ended[trial_count] = words[4] + 0
    if (!(words[1] in launches)) cases[++case_count] = words[1]
    launches[words[1]] += words[2]
  }
  trial = 1
}

# A line is "THREAD PID TIME: EVENT: DETAILS", and a thread's name may hold spaces.
match($0, / +-?[0-9]+ +[0-9]+\.[0-9]+: /) {
  thread = substr($0, 1, RSTART - 1)
  split(substr($0, RSTART), words, " ")
  sub(/^ +/, "", thread)
  sub(/^iou-wrk-[0-9]+$/, "iou-wrk", thread)
  pid = words[1]
  time = words[2] + 0
  event = words[3]
  if (loadgen_pid == "" && thread == substr(loadgen, 1, 15)) loadgen_pid = pid

  while (trial < trial_count && time > ended[trial]) trial++
  if (time < began[trial] || time > ended[trial]) next
  name = case_of[trial]

  if (event ~ /sys_enter/) {
    kind = "calls"
    call = words[5] in call_name ? call_name[words[5]] : words[5]
    calls[name "\t" thread "\t" call]++
    calls[name "\t" thread "\t(all)"]++
  } else if (event ~ /context-switches/) kind = "switches"
  else if (event ~ /page-faults/) kind = "faults"
  else kind = "inodes"
  if (pid != loadgen_pid) total[name, kind]++
}

function per_launch(name, kind) {
  return launches[name] ? sprintf("%.1f", total[name, kind] / launches[name]) : "-"
}

END {
  for (key in calls) {
    split(key, words, "\t")
    count = launches[words[1]]
    if (count && calls[key] >= count / 10) printf "%s\t%.1f\n", key, calls[key] / count
  }
  for (number = 1; number <= case_count; number++) {
    name = cases[number]
    inodes = counts_inodes ? per_launch(name, "inodes") : "-"
    printf("%s\t%s\t%s\t%s\t%s\n", name, per_launch(name, "calls"), inodes,
      per_launch(name, "switches"), per_launch(name, "faults")) >totals
  }
}
