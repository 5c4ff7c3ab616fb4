"""`elastic-fsm run`: a supervisor, its workers, and the pools that start them."""
