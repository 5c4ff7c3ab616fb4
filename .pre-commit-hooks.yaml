- id: elastic-fsm-lint
  name: elastic-fsm lint
  description: Checks and proves recovery policies.
  entry: elastic-fsm lint
  language: python
  files: (^|/)policies/[^/]+\.ya?ml$
