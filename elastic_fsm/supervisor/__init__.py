"""`elastic-fsm run`: carries out the machine's actions with worker processes, through one agent on each host."""
