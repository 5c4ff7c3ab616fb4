# A faulty policy: its retry spends nothing, so a job could fail for ever.
version: 1
extends: pause_resume
transitions:
  - {name: retry, from: [RESUMING, RUNNING, DRAINING], on: [loss, timeout], to: DRAINING, do: abort}
