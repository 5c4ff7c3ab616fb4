"""A pool whose processes run on other nodes, each under an agent of ours. Ray only places the agents."""
