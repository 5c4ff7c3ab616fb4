"""The ending of a process that is not process 0, in a job with no supervisor."""

from support import quick

from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.agent_messages import Attach
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.rpc.process_messages import WriterSpec
from elastic_fsm.runtime.background import in_background
from elastic_fsm.runtime.event_queue import EventQueue
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.training.embedded_host import EmbeddedHost


def test_it_does_not_wait_for_a_process_0_that_has_left_already():
    """JAX would abort it in that wait, soon after process 0 had exited."""
    policy = quick(slices={"lease": "1h"}, timeouts={"drain": "4h"})
    spec = WriterSpec("127.0.0.1", handshake.new_token())
    host = EmbeddedHost(policy, spec, True, ListenerDispatcher(()), EventQueue())
    try:
        address = host.listen()
        with handshake.connect(address.host, address.port, spec.token, 30) as connection:
            Channel(connection).send(Attach())
        for _ in range(2):  # the first may begin before the host has seen the connection close
            assert in_background(host.flush).exception(timeout=30) is None
    finally:
        host.close()
