"""The linter: finds mistakes in a policy by static checks, and by exploring the machine that will run it."""
