"""How our processes talk to each other: one channel, one handshake, and a class for each message."""

# The codec finds a class by its name, and an agent relays messages that it never mentions itself.
from elastic_fsm.rpc import agent_messages, helper_messages, peer_messages, process_messages, sync_messages

__all__ = ["agent_messages", "helper_messages", "peer_messages", "process_messages", "sync_messages"]
