# yaml-language-server: $schema=../schemas/policy.schema.json
# For a queue that bills by the hour: a few retries, and a hard end.
version: 1
extends: pause_resume

retries:
  max: 3                # in a row with no progress
  total: 10             # in all, however much progress lies between them

timeouts:
  job: 12h              # wall time from the first start, over all restarts
  wait: 30m
