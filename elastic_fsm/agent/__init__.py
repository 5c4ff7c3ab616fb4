"""What runs on each host: the agent, its fork servers, and the workers and checkpoint writers that they fork."""
