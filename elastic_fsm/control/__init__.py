"""`elastic-fsm ctl`: requests to a live run, and their answers."""
