"""Runs one seeded history of faults, then stops the faults and demands that the run completes.

A history is a series of episodes. Each begins while the job is running well, injects one fault or a burst of them,
and lasts until the job commits new steps again. A single fault has an exact price; a burst has an upper bound.
"""

import asyncio
import contextlib
import logging
import random

from elastic_fsm.policy.vocabulary import Outcome, State
from simulation import faults
from simulation.virtual_loop import VirtualLoop
from simulation.world import MAX_RETRIES, Scenario, World

EPISODES = 8
RECOVERY_SECONDS = 600
"""Of virtual time. A job that has not recovered by then never will."""


class Violation(AssertionError):
    """Its text is the seed, the broken rule, and the end of the history."""


@contextlib.contextmanager
def simulated_world(seed, scenario=None):
    """A world whose job has started and made its first commit."""
    chance, loop = random.Random(seed), VirtualLoop()
    world = None
    asyncio.events._set_running_loop(loop)
    logging.disable(logging.CRITICAL)
    try:
        world = World(loop, chance, scenario or Scenario.draw(chance))
        world.launch()
        recover(world)
        yield world
    except Exception as error:
        story = "\n".join(f"{time:9.3f} {text}" for time, text in world.trace[-60:]) if world else ""
        raise Violation(f"seed {seed}: {error!r}\n{world and world.scenario}\n{story}") from error
    finally:
        for task in asyncio.all_tasks(loop):
            task.cancel()
        with contextlib.suppress(Exception):
            loop.run_until(lambda: True, 0)
        logging.disable(logging.NOTSET)
        asyncio.events._set_running_loop(None)


def run_history(seed):
    """Gives the world, whose `faults` says how many it has seen. Raises `Violation`."""
    with simulated_world(seed) as world:
        chance, world.faults = world.random, 0
        for _ in range(EPISODES):
            count = chance.choice([1, 1, 2, 3, 4, 6])
            run_episode(world, chance.choices(list(faults.WEIGHTS), list(faults.WEIGHTS.values()), k=count))
            world.faults += count
        if ending := chance.choice([None, None, None, terminate, fail_every_write]):
            ending(world)
            world.faults += 1
        complete(world)
    return world


def run_episode(world, injections):
    chance = world.random
    wait(world, chance.uniform(0, 2))
    has_leftovers = _has_pending_faults(world)
    for number, inject in enumerate(injections):
        if number:
            wait(world, chance.choice([0, 0.002, 0.02, 0.1, 0.3, 1, 3, 7]) * chance.uniform(0.5, 1.5))
        world.is_calm = len(injections) == 1 and not has_leftovers and world.machine.phase is State.RUNNING
        world.note(f"FAULT {inject.__name__}")
        world.charges_allowed += inject(world)
    if world.bad_gpus:
        _check_gpu_is_avoided(world)
    recover(world)


def _check_gpu_is_avoided(world):
    machine, scenario = world.machine, world.scenario
    charges, commits = machine.budget.total_retries, world.commits
    can_avoid = scenario.spares or (scenario.policy == "replica_resize" and scenario.slices > 1)
    is_whole = len(machine.availability.healthy) == scenario.slices and len(world.may_be_avoided) == 1
    if world.is_calm and can_avoid and is_whole:
        wait(world, 10, until=lambda: world.commits > commits + 1)
        assert world.commits > commits, "the job did not go on without the slice that raises ECC errors"
        assert world.machine.budget.total_retries == charges + 1, "a bad GPU cost more than one retry"
    else:
        wait(world, 4)
    world.bad_gpus.clear()


def _has_pending_faults(world):
    """Those that wait for their moment, and may strike in a later episode."""
    hosts = world.hosts.values()
    is_network_bad = any(not host.link or host.link.drop_next or host.link.is_cut or host.is_leaving for host in hosts)
    is_storage_slow = world.storage.delays or world.storage.busy_until > world.loop.now
    return is_network_bad or is_storage_slow or any(host.frozen_fork_server for host in hosts) or world.busy_devices


def wait(world, seconds, until=lambda: False):
    """Meanwhile, plays the scheduler that starts a supervisor again."""
    deadline = world.loop.now + seconds
    while world.loop.run_until(lambda: world.run.done() or until(), deadline) and world.run.done():
        error, ending = world.run.result(), world.machine.ending
        tries = max(world.machine.budget.retries, world.machine.failed_writes)
        is_out_of_retries = ending.outcome is Outcome.FAILED and tries >= MAX_RETRIES
        is_stuck_by_pause = ending.outcome is Outcome.RESTART and world.was_paused
        assert is_out_of_retries or is_stuck_by_pause, f"the run ended needlessly: {error!r}"
        world.launch()
    return until()


def recover(world):
    """Waits until every fault has had its effect and the job commits again. Then forgets the episode."""

    def is_over():
        if world.commits <= commits:
            return False
        is_quiet = all(host.link and not host.link.is_cut and host.agent for host in world.hosts.values())
        are_well = not any(worker.is_frozen or worker.is_stuck for worker in world.workers)
        is_running = world.machine.phase is State.RUNNING and world.committed_step > step
        is_stalled = any(host.link and host.link.stalled_until > world.loop.now for host in world.hosts.values())
        return is_quiet and are_well and is_running and not is_stalled

    for _ in range(2):  # the first commit may have been under way before the fault
        commits, step = world.commits, -1
        assert wait(world, RECOVERY_SECONDS, is_over), "the job did not recover"
    if not _has_pending_faults(world):
        world.charges_allowed = world.machine.budget.total_retries
        world.may_be_blamed = set(range(world.scenario.slices)) - world.machine.availability.healthy
        world.was_paused = False
        is_lasting = world.supervisor.state.health.unreaped_slices
        if world.may_be_avoided and not is_lasting and world.random.random() < 0.7:  # else the next episode meets it
            wait(world, world.policy.healing.blame.avoid_for + world.policy.slices.poll_interval)
            wait(world, RECOVERY_SECONDS, until=lambda: world.machine.phase is State.RUNNING)
            world.may_be_avoided.clear()


def _clear_faults(world):
    world.storage.failures, world.storage.delays = 0, []
    for host in world.hosts.values():
        host.link.drop_next, host.frozen_fork_server = False, None


def terminate(world):
    """SIGTERM: the run must end within the drain time, with all that was committed on disk."""
    _clear_faults(world)
    wait(world, world.policy.timeouts.save + 5)  # for a slow write that is under way
    recover(world)
    wait(world, world.random.uniform(0, 2))
    signalled_at = world.loop.now
    world.note("FAULT SIGTERM")
    world.send_signal("SIGTERM")
    assert world.loop.run_until(world.run.done, signalled_at + RECOVERY_SECONDS), "SIGTERM did not end the run"
    assert world.machine.ending.outcome is Outcome.PREEMPTED
    assert world.ended_at <= signalled_at + world.policy.timeouts.drain + 0.01
    assert world.disk_at_end == world.committed_step, "committed steps were not saved"
    world.launch()


def fail_every_write(world):
    """The run must end, and must not restart its healthy workers on the way."""
    _clear_faults(world)
    world.note("FAULT every write fails")
    world.storage.failures = float("inf")
    assert world.loop.run_until(world.run.done, world.loop.now + RECOVERY_SECONDS), "failed writes never end the run"
    assert world.machine.ending.outcome is Outcome.FAILED
    assert Outcome.FAILED in world.heard or world.machine.ending.source is not State.RUNNING
    world.storage.failures, world.charges_allowed = 0, 0
    world.launch()


def complete(world):
    recover(world)
    _clear_faults(world)
    world.last_step = world.committed_step + 8
    assert world.loop.run_until(world.run.done, world.loop.now + RECOVERY_SECONDS), "the run did not complete"
    assert (world.run.result(), world.exit_code) == (None, 0)
    assert world.storage.step == world.last_step
