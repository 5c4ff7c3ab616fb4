"""Where the agents run: on this machine, or on the nodes of a Ray cluster. A cluster only starts them."""
