"""A process that carries out one storage task. That way no worker waits for storage, and a hung write can be killed."""

import contextlib
import os
import sys
import threading
from pathlib import Path

from elastic_fsm.checkpoint import tasks
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.rpc.file_messages import WithFiles
from elastic_fsm.rpc.process_messages import WriterSpec
from elastic_fsm.runtime.background import LOW_PRIORITY


def main(channel: Channel, policy: Policy, spec: WriterSpec) -> None:
    os.nice(LOW_PRIORITY)
    with contextlib.suppress(OSError):  # Linux may share the CPU by session first. This session has only writers.
        Path("/proc/self/autogroup").write_text(str(LOW_PRIORITY))
    request = channel.receive()
    assert isinstance(request, WithFiles)
    tasks.carry_out(request, policy, spec, channel.send, cancelled=threading.Event())
    sys.stderr.flush()
    os._exit(0)  # an ordinary exit would wait for storage threads
