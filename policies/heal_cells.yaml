# yaml-language-server: $schema=../schemas/policy.schema.json
# For `elastic-fsm heal`: restart sick cells, with the timings of Miles' own controller.
version: 1
extends: pause_resume

slices:
  poll_interval: 10s
  probe_timeout: 10s    # for the whole list of cells, however slowly it arrives

healing:
  resume_delay: 10s
  cooldown: 10s
  timeout: 30s          # for one suspend or resume
  relapse_window: 10m
  backoff: {initial: 10s, factor: 2, max: 5m}
  quarantine: {after: 5, duration: 1h}
  parallel: 16
  hold: {above: 50%, duration: 5m}   # with most cells sick, suspect the network; then heal one at a time
