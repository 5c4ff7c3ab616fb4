version: 1
extends: pause_resume
snapshot: {every: 2 steps}
checkpoint: {every: 4 steps, keep: 1}
retries: {max: 7, backoff: {initial: 10ms, max: 50ms}}
