"""The interface of pathwaysutils 0.1.14, translated to a policy and run on our machine and driver."""
