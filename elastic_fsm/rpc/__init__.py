"""How our processes talk to each other: one channel, one handshake, and a class for each message."""

# The codec finds a class by its name, and an agent relays messages that it never mentions itself.
from elastic_fsm.rpc import (  # noqa: F401
    agent_messages,
    file_messages,
    handover_messages,
    helper_messages,
    join_messages,
    peer_messages,
    process_messages,
    program_messages,
    snapshot_messages,
    speed_messages,
    storage_messages,
    sync_messages,
)
