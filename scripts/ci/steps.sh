# shellcheck shell=bash
# Runs named steps side by side. .ci/run and release_checks.sh source this file.
#
#   start NAME COMMAND...   starts a step in the background
#   finish                  waits for all steps, and ends the script with status 1 if any failed
#
# A step's output is printed in one piece when the step ends. Each step has a process group of its
# own, which is killed when the step ends, so nothing outlives the script.

step_limit=${step_limit:-30m} # This only keeps a step that hangs from running for ever.
step_logs=$(mktemp -d)
step_summary=()
step_failures=0
declare -A step_names=() step_starts=()

start() {
    local name=$1
    shift
    echo "--- $name: started"
    # timeout makes the process group. SIGINT lets pytest stop the servers of its fixtures.
    timeout --verbose --signal INT --kill-after 30 "$step_limit" "$@" \
        < /dev/null > "$step_logs/$name" 2>&1 &
    step_names[$!]=$name step_starts[$!]=$SECONDS
}

finish() {
    wait_for_steps
    ((step_failures == 0)) || exit 1
}

wait_for_steps() {
    local pid
    # The steps are polled, because `wait -n` overlooks one that ended before it was called.
    while ((${#step_names[@]})); do
        sleep 0.2
        for pid in "${!step_names[@]}"; do
            kill -0 "$pid" 2> /dev/null || report_step "$pid"
        done
    done
}

report_step() {
    local pid=$1 name=${step_names[$1]} verdict=passed line
    wait "$pid" || verdict="FAILED with status $?" step_failures=$((step_failures + 1))
    kill -KILL -- "-$pid" 2> /dev/null || true
    unset "step_names[$pid]"
    printf -v line '%-18s %5d s  %s' "$name" $((SECONDS - step_starts[$pid])) "$verdict"
    step_summary+=("$line")
    echo "=== $line"
    cat "$step_logs/$name"
}

stop_steps_and_summarize() {
    kill -INT "${!step_names[@]}" 2> /dev/null || true
    wait_for_steps
    rm -rf "$step_logs"
    printf '%s\n' "" "${step_summary[@]}"
    printf '%-18s %5d s\n' "in all" "$SECONDS"
}

trap stop_steps_and_summarize EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP
