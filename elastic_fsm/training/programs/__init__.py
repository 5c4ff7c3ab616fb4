"""`elastic_fsm.jit` in a supervised worker: the agents keep its programs, so a new worker need not trace first."""
