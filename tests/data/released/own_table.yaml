# A policy that extends nothing and lists every row itself. It has no row for an event that was added after the release.
version: 1
slices: {min: 1}
snapshot: {every: 2 steps}
timeouts: {wait: 5s}
transitions:
  - {name: my-save-and-leave, from: RUNNING, on: [terminate, interrupt], to: DRAINING, do: checkpoint}
  - {name: my-keep-saving, from: DRAINING, on: [terminate, interrupt], guard: saving}
  - {name: my-leave-now, from: any, on: [terminate, interrupt], to: DRAINING, outcome: preempted}
  - {name: my-leave, from: DRAINING, on: [drained, stranded, timeout, job_timeout, loss, fatal, out_of_memory],
     guard: leaving, to: DRAINING, outcome: preempted}
  - {name: my-start, from: WAITING_FOR_SLICES, on: polled,
     guard: usable_slices >= min_slices and not backing_off, to: RESUMING}
  - {name: my-run, from: RESUMING, on: resumed, to: RUNNING}
  - {name: my-finish, from: [RUNNING, DRAINING], on: finished, to: DRAINING, do: checkpoint}
  - {name: my-complete, from: DRAINING, on: drained, guard: finished, to: DRAINING, outcome: completed}
  - {name: my-go-again, from: DRAINING, on: drained, to: WAITING_FOR_SLICES}
  - {name: my-heed-notice, from: RUNNING, on: notice, to: DRAINING, do: checkpoint}
  - {name: my-choose-again, from: RESUMING, on: [notice, misfit], to: DRAINING, do: abort}
  - {name: my-missed-notice, from: DRAINING, on: [timeout, slice_down, preempted],
     guard: saving and noticed, to: DRAINING, do: abort}
  - {name: my-preempted-after-progress, from: [RUNNING, DRAINING], on: preempted,
     guard: progressed, to: DRAINING, do: abort}
  - {name: my-bug, from: any, on: [fatal, out_of_memory], to: FAILED}
  - {name: my-likely-bug, from: any, on: unknown,
     guard: lost_slices == 0 and unexplained_retries >= max_unexplained_retries, to: FAILED}
  - {name: my-last-save, from: DRAINING, on: job_timeout, guard: finished}
  - {name: my-out-of-time, from: any, on: job_timeout, to: FAILED, do: snapshot}
  - {name: my-no-slices, from: WAITING_FOR_SLICES, on: timeout, to: FAILED}
  - {name: my-stuck, from: DRAINING, on: [timeout, stranded], guard: not saving, to: DRAINING, outcome: restart}
  - {name: my-out-of-retries, from: any, on: [loss, timeout, crashed],
     guard: retries >= max_retries or total_retries >= max_total_retries, to: FAILED}
  - {name: my-retry, from: [RESUMING, RUNNING, DRAINING], on: [loss, timeout], to: DRAINING, do: [charge, abort]}
  - {name: my-retry-after-crash, from: WAITING_FOR_SLICES, on: crashed, do: charge}
