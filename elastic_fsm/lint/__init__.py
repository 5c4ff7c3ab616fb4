"""Finds what is wrong with a policy that loads: by rules, and by exploring the machine that will run it."""
