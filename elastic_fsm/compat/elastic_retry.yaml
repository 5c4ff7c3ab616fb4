# What `elastic_retry` does. Its arguments set slices.min, slices.poll_interval, timeouts.wait and retries.total.
# The caller's `retry_policy` limits the retries, and the linter cannot see into a Python function:
# lint: ignore-file[endless-retry, unlimited-retries, over-budget]
# The decorated function does its own saving and signal handling, and decides itself when to grow:
# lint: ignore-file[never-saved, ignored-signal, ignored-notice, never-grows, needless-stop]
version: 1

retries:
  max: never
  unexplained: 10   # only where the caller sets no limit
  backoff: {initial: 0s}

timeouts: {first_step: never, step: never, drain: never, save: never, wait: never, resume: never}
snapshot: {every: never}
checkpoint: {every: never}

transitions:
  - {name: start, from: WAITING_FOR_SLICES, on: polled,
     guard: usable_slices >= min_slices and not backing_off, to: RESUMING}
  - {name: run, from: RESUMING, on: resumed, to: RUNNING}
  - {name: finish, from: [RUNNING, DRAINING], on: finished, to: DRAINING, do: snapshot}
  - {name: complete, from: DRAINING, on: drained, guard: finished, to: DRAINING, outcome: completed}

  # ScaleUpSignalError arrives as the event `transient`, so growing costs a retry, as a loss does.
  # `abort` calls the event callback, and then asks `retry_policy`.
  - {name: elastic-event, from: [RESUMING, RUNNING, DRAINING], on: loss, to: DRAINING, do: [charge, abort]}
  - {name: no-retry, from: DRAINING, on: drained, to: FAILED,
     guard: retry_refused or total_retries >= max_total_retries or unexplained_retries >= max_unexplained_retries}
  - {name: go-again, from: DRAINING, on: drained, to: WAITING_FOR_SLICES}

  - {name: no-slices, from: WAITING_FOR_SLICES, on: timeout, to: FAILED}
  - {name: stop, from: any, on: [fatal, out_of_memory, terminate, interrupt, crashed, stranded, misfit], to: FAILED}
