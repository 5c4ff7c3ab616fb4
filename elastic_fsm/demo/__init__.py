"""A small transformer that is trained, broken on purpose, and checked against an unbroken run."""
