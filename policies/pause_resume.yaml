# yaml-language-server: $schema=../schemas/policy.schema.json
# After a loss, wait until every slice is back, then go on from the newest save.
# Every other policy starts from these values.
version: 1

slices:
  min: all              # a count, a percentage ("75%") or all
  max: all              # healthy slices beyond this are spares
  sizes: any            # or a list, such as [1, 2, 4]
  poll_interval: 10s
  probe_timeout: 30s
  lease: 10s            # a node's agent, or the local one, that is silent this long is lost
  stable_for: 0s        # a returning slice stays healthy this long first

retries:
  max: 10               # in a row with no new committed progress; 0 never retries
  unexplained: 3        # of those, for unknown errors on healthy slices
  total: never          # in the run's whole life; never turns a limit off
  backoff: {initial: 1s, factor: 2, max: 5m, jitter: 0.1, seed: 0}

timeouts: {job: never, first_step: 30m, step: 10m, drain: 25s, save: 30m, wait: 1h, resume: 10m, kill: 10s}

snapshot:               # to host memory
  every: 30s            # a duration, "50 steps" or never
  copies: 2             # of each shard, in different slices; in different hosts if there is one slice
checkpoint:             # to disk; also whenever the run ends
  every: 10m
  keep: 3               # the newest
  keep_every: never     # or "1000 steps": these are saved too, and kept for good
  keep_best: {by: "", mode: min, count: 1}   # by a value given to ctx.log, such as val_loss

preemption: {grace: 30s, signals: [SIGTERM]}
cleanup: {clear_caches: false, delete_live_arrays: false}
exit_codes: {preempted: 143, restart: 42}

healing:                # under a supervisor: suspend a sick slice, wait, resume it, cool down
  resume_delay: 0s
  cooldown: 0s
  timeout: 5m
  relapse_window: 1m    # sick again this soon after a heal, with no commit between: back off
  backoff: {initial: 2s, factor: 2, max: 5m}   # above retries.backoff, so that a job may shrink meanwhile
  quarantine: {after: 3, duration: 10m}   # failed heals or starts in a row
  parallel: all         # heals at one time
  hold: {above: 100%, duration: 5m}       # with more than this share sick, wait, then heal one at a time
  blame:                # when a slice is at fault although its workers did not die
    errors: [gpu-hardware, tpu-hardware]  # it raised an error that matches one of these rules
    hangs: 2                              # it alone was behind in this many hangs in a row
    avoid_for: 10m                        # leave it out this long, if the job can run without it

numerics:
  watch: []             # names given to ctx.log, such as [loss], to check for NaN and spikes
  spike: {window: 128, deviations: 8, rise: 20%, in_a_row: 3}
  compare_replicas: false
  max_rollbacks: 5      # in a row with no checked progress
  max_trials: 16        # likewise, to find a slice that corrupts results
  quarantine_for: 1d
  skip: {initial: 20, factor: 2, total: 2000}   # steps' worth of data

stragglers: {slower_by: 1.5, evict: false, avoid_for: 30m}

# The first row whose state, event and guard match is taken.
transitions:
  # Told to leave. These rows come first, so a signal wins over any later fault.
  - {name: save-and-leave, from: RUNNING, on: [terminate, interrupt], to: DRAINING, do: checkpoint}
  - {name: keep-saving, from: DRAINING, on: [terminate, interrupt], guard: saving}
  - {name: leave-now, from: any, on: [terminate, interrupt], to: DRAINING, outcome: preempted}
  - {name: leave, from: DRAINING, on: [drained, stranded, timeout, job_timeout, loss, fatal, out_of_memory],
     guard: leaving, to: DRAINING, outcome: preempted}
  - {name: leave-unsaved, from: DRAINING, on: [bad_numbers, trial_ended],
     guard: leaving, to: DRAINING, outcome: preempted}

  # Requests from `elastic-fsm ctl`. One that no row takes is refused.
  - {name: save-and-stop, from: RUNNING, on: ctl_stop, to: DRAINING, do: checkpoint}
  - {name: stop-after-saving, from: DRAINING, on: ctl_stop, guard: saving}
  - {name: stop-now, from: any, on: ctl_stop, to: DRAINING, outcome: preempted}
  - {name: save-and-wait, from: RUNNING, on: [ctl_pause, ctl_drain], guard: interrupts, to: DRAINING, do: checkpoint}
  - {name: new-workers, from: RUNNING, on: [ctl_restart, ctl_reload], guard: interrupts, to: DRAINING, do: snapshot}
  - {name: start-over, from: RESUMING, on: [ctl_pause, ctl_drain, ctl_restart, ctl_reload],
     guard: interrupts, to: DRAINING, do: abort}
  - {name: accept, from: any, on: request, guard: not leaving and not finished and (saving or not interrupts)}

  # The healthy path.
  - {name: start, from: WAITING_FOR_SLICES, on: polled,
     guard: usable_slices >= min_slices and not backing_off, to: RESUMING}
  - {name: run, from: RESUMING, on: resumed, to: RUNNING}
  - {name: finish, from: [RUNNING, DRAINING], on: finished, to: DRAINING, do: checkpoint}
  - {name: complete, from: DRAINING, on: drained, guard: finished, to: DRAINING, outcome: completed}
  - {name: go-again, from: DRAINING, on: drained, to: WAITING_FOR_SLICES}

  # Changes of slices that spend no retry.
  - {name: grow, from: RUNNING, on: polled, guard: usable_slices > active_slices, to: DRAINING, do: snapshot}
  - {name: heed-notice, from: RUNNING, on: notice, to: DRAINING, do: checkpoint}
  - {name: choose-again, from: RESUMING, on: [notice, misfit], to: DRAINING, do: abort}
  - {name: missed-notice, from: DRAINING, on: [timeout, slice_down, preempted],
     guard: saving and noticed, to: DRAINING, do: abort}
  - {name: preempted-after-progress, from: [RUNNING, DRAINING], on: preempted,
     guard: progressed, to: DRAINING, do: abort}

  # Other events that spend no retry.
  - {name: replay-to-data-end, from: [RUNNING, DRAINING], on: data_ended, to: DRAINING, do: abort}
  - {name: compile-again, from: [RUNNING, DRAINING], on: stale_program, to: DRAINING, do: abort}
  - {name: write-again, from: any, on: write_failed, guard: failed_writes <= max_retries or leaving}

  # Bad numbers: go back to a good save. Replay; if the fault repeats, blame a slice, or else the data.
  - {name: out-of-rollbacks, from: [RESUMING, RUNNING, DRAINING], on: [bad_numbers, trial_ended],
     guard: rollbacks >= max_rollbacks, to: FAILED}
  - {name: quarantine-slice, from: [RESUMING, RUNNING, DRAINING], on: [bad_numbers, trial_ended],
     guard: slice_blamed, to: DRAINING, do: [quarantine, rollback, abort]}
  - {name: bisect-slices, from: [RESUMING, RUNNING, DRAINING], on: [bad_numbers, trial_ended],
     guard: can_bisect, to: DRAINING, do: [bisect, abort]}
  - {name: out-of-skips, from: [RESUMING, RUNNING, DRAINING], on: [bad_numbers, trial_ended],
     guard: data_blamed and not can_skip, to: FAILED}
  - {name: skip-data, from: [RESUMING, RUNNING, DRAINING], on: [bad_numbers, trial_ended],
     guard: data_blamed, to: DRAINING, do: [skip, rollback, abort]}
  - {name: replay, from: [RESUMING, RUNNING, DRAINING], on: [bad_numbers, trial_ended],
     to: DRAINING, do: [rollback, abort]}

  # Slow hosts.
  - {name: evict-slice, from: RUNNING, on: slow_slice, guard: eviction_pays, to: DRAINING, do: [evict, snapshot]}
  - {name: undo-eviction, from: RUNNING, on: still_slow, do: readmit}

  # Faults that a retry cannot fix.
  - {name: cannot-write, from: any, on: write_failed, to: FAILED}
  - {name: bug, from: any, on: [fatal, out_of_memory], to: FAILED}
  - {name: likely-bug, from: any, on: unknown,
     guard: lost_slices == 0 and unexplained_retries >= max_unexplained_retries, to: FAILED}
  - {name: last-save, from: DRAINING, on: job_timeout, guard: finished}
  - {name: out-of-time, from: any, on: job_timeout, to: FAILED, do: snapshot}
  - {name: no-slices, from: WAITING_FOR_SLICES, on: timeout, to: FAILED}
  - {name: stuck, from: DRAINING, on: [timeout, stranded], guard: not saving, to: DRAINING, outcome: restart}

  # Everything else spends a retry.
  - {name: out-of-retries, from: any, on: [loss, timeout, crashed],
     guard: retries >= max_retries or total_retries >= max_total_retries, to: FAILED}
  - {name: retry, from: [RESUMING, RUNNING, DRAINING], on: [loss, timeout], to: DRAINING, do: [charge, abort]}
  - {name: retry-after-crash, from: WAITING_FOR_SLICES, on: crashed, do: charge}
