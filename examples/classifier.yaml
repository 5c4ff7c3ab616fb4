# yaml-language-server: $schema=../schemas/policy.schema.json
# A policy scaled down to a job of one minute.
version: 1
extends: replica_resize

snapshot: {every: 10s}
checkpoint: {every: 30s}
timeouts: {step: 20s}
healing: {resume_delay: 5s}   # so that you can watch it shrink and grow
