# yaml-language-server: $schema=../schemas/policy.schema.json
# For debugging and CI: stop at the first loss. SIGTERM and Ctrl-C still save.
version: 1
extends: pause_resume

retries: {max: 0}
timeouts: {wait: 1m}

# A child edits the inherited table by name. A new name adds a row ahead of the
# parent's, a known name replaces that row, and `remove` deletes it.
transitions:
  - {name: preempted-after-progress, remove: true}
