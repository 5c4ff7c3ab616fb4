# yaml-language-server: $schema=../schemas/policy.schema.json
# For a job that nobody is watching: it also recovers from bad numbers, silent corruption and slow hosts.
version: 1
extends: replica_resize

numerics:
  watch: [loss]         # the step must call ctx.log(loss=...)
  compare_replicas: true

stragglers: {evict: true}

timeouts: {step: auto}  # five times the longest step seen, and at least 10s
