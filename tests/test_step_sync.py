"""What a process asks for while the processes agree on a step."""

import pytest

from elastic_fsm.machine.actions import Abort
from elastic_fsm.rpc.sync_messages import HoldSteps, SyncAt, SyncRequest, SyncWanted
from elastic_fsm.runtime.commands import CommandQueue
from elastic_fsm.runtime.step_sync import SyncFollower


@pytest.fixture
def sent():
    return []


@pytest.fixture
def commands():
    return CommandQueue()


@pytest.fixture
def follower(commands, sent):
    return SyncFollower(commands, sent.append, read_step=lambda: 5, keeps_time=True)


def requests(sent):
    return [message.request for message in sent if isinstance(message, SyncWanted)]


def test_a_save_that_is_being_agreed_on_is_not_followed_by_a_second_one(follower, sent):
    follower.agree(4, SyncRequest.SNAPSHOT)
    follower.agree(5, SyncRequest.CHECKPOINT)
    follower.on_message(HoldSteps())
    follower.on_message(SyncAt(6, SyncRequest.SNAPSHOT))
    assert follower.agree(6, SyncRequest.CHECKPOINT) is SyncRequest.SNAPSHOT
    assert requests(sent) == [SyncRequest.SNAPSHOT]

    follower.agree(7, SyncRequest.CHECKPOINT)
    assert requests(sent) == [SyncRequest.SNAPSHOT, SyncRequest.CHECKPOINT]


def test_no_timed_save_is_asked_for_during_an_exchange_that_another_process_began(follower, sent):
    follower.on_message(HoldSteps())
    follower.on_message(SyncAt(6, SyncRequest.CHECKPOINT))
    assert follower.agree(6, SyncRequest.SNAPSHOT) is SyncRequest.CHECKPOINT
    assert requests(sent) == []


def test_a_stop_is_asked_for_even_while_a_save_is_being_agreed_on(follower, commands, sent):
    follower.agree(4, SyncRequest.SNAPSHOT)
    commands.put(Abort(attempt=1))
    follower.agree(5, SyncRequest.NOTHING)
    assert requests(sent) == [SyncRequest.SNAPSHOT, SyncRequest.STOP]
