"""Job files for schedulers, which agree with a policy. Each starts `elastic_fsm.task` on every node."""
