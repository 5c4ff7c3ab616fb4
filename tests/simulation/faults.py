"""What can go wrong. Each function injects one fault, and says how many retries it may cost."""

from elastic_fsm.machine import events
from simulation.storage import FakeWriter
from simulation.workers import SIGKILL

SIGSEGV = -11


def _pick_worker(world):
    if not (workers := [worker for worker in world.workers if not worker.is_frozen]):
        return None
    worker = world.random.choice(workers)
    world.may_be_blamed.add(worker.slice)
    world.note(f"    on rank {worker.rank} of attempt {worker.spec.number}, slice {worker.slice}")
    return worker


def _pick_host(world, has_workers=False):
    hosts = [host for host in world.hosts.values() if host.link and (host.slices or not has_workers)]
    if not hosts:
        return None
    host = world.random.choice(hosts)
    world.note(f"    on {host.name}")
    return host


def kill_worker(world):
    if worker := _pick_worker(world):
        worker.die(world.random.choice([SIGKILL, SIGKILL, SIGSEGV, 3]))
    return 1


def freeze_worker(world):
    if worker := _pick_worker(world):
        worker.is_frozen = True
    return 1


def hang_with_heartbeat(world):
    if worker := _pick_worker(world):
        worker.is_stuck = True
        world.may_be_avoided.add(worker.slice)
        if sum(peer.is_stuck for peer in worker.collective.workers.values()) > 1:  # a sound rank may be the odd one out
            world.may_be_avoided.update(worker.spec.slices)
    return 1


def leave_worker_unreapable(world):
    """It is stuck in a driver: silent, deaf to SIGKILL, and reaped only much later."""
    if worker := _pick_worker(world):
        worker.is_frozen = worker.is_unreapable = True
        world.may_be_avoided.add(worker.slice)
        world.loop.after(world.random.choice([15, 60]), lambda: worker.is_alive or worker.host.reap(worker, SIGKILL))
    return 1


def break_gpu(world):
    """Every step on the slice raises an ECC error, until the end of the episode. Each costs its own retry."""
    if worker := _pick_worker(world):
        world.bad_gpus.add(worker.slice)
        world.memory_suspect.add(worker.slice)
        world.may_be_avoided.add(worker.slice)
    return 0


def keep_devices_busy(world):
    """A killed worker's devices are freed only some seconds later."""
    if world.commits and (worker := _pick_worker(world)):
        world.busy_devices.add(worker.slice)
        world.loop.after(world.random.uniform(0.5, 4), world.busy_devices.discard, worker.slice)
        worker.die(SIGKILL)
    return 1


def give_notice(world):
    if worker := _pick_worker(world):
        worker.post(events.Noticed(frozenset({worker.slice})))
    return 0


def kill_host(world):
    if (host := _pick_host(world, has_workers=True)) and not host.has_storage:
        world.may_be_blamed.update(host.slices)
        world.down_for[host.name] = world.random.choice([0.5, 3, 8])
        host.stop_agent(keeps_memory=False)
    return 1


def cut_off_host(world):
    """Or freeze it: all its messages are lost, and no connection closes."""
    if host := _pick_host(world):
        world.may_be_blamed.update(host.slices)
        host.link.is_cut = True
    return 1


def partition(world):
    """Some hosts, or all, are cut off for longer than the lease. Their workers live on until they are back."""
    hosts = [host for host in world.hosts.values() if host.link and not host.has_storage]
    cut, seconds = world.random.sample(hosts, world.random.randint(0, len(hosts))), world.random.choice([12, 25, 60])
    for host in cut:
        world.note(f"    on {host.name}")
        world.may_be_blamed.update(host.slices)
        host.link.is_cut, host.cut_until = True, world.loop.now + seconds
    return len(cut)  # a spare among them may be chosen just before its lease runs out


def evict_host(world):
    if (host := _pick_host(world, has_workers=True)) and not host.has_storage:
        world.may_be_blamed.update(host.slices)
        host.leave()
    return 0


def kill_supervisor(world):
    if not world.has_supervisor:
        return 0
    world.kill_supervisor(down_for=world.random.choice([0.1, 2, 20]))
    return 1


def kill_agent(world):
    if host := _pick_host(world):
        world.may_be_blamed.update(host.slices)
        host.stop_agent(keeps_memory=host.has_storage)
    return int(bool(host and host.slices) or not world.is_calm)  # the head's matters only to a restore from disk


def kill_fork_server(world):
    if host := _pick_host(world, has_workers=True):
        host.kill_fork_server()
    return 1


def freeze_fork_server(world):
    if host := _pick_host(world, has_workers=True):
        host.freeze_fork_server()
        if not world.is_calm:  # it may freeze just after its answer, and leave killed workers unreaped
            world.may_be_avoided.update(host.slices)
            world.may_be_blamed.update(host.slices)
    return 0


def kill_checkpoint_writer(world):
    for host in world.hosts.values():
        for process in list(host.processes.values()):
            if isinstance(process, FakeWriter):
                process.die(SIGKILL)
    return int(not world.is_calm)  # a restore that loses its reader fails


def fail_writes(world):
    world.storage.failures = min(5, world.storage.failures + world.random.randint(1, 3))
    return 0


def slow_down_a_write(world):
    world.storage.delays.append(world.random.choice([3, 12, 1000]))
    return int(not world.is_calm)  # a drain may run out of time


def delay_messages(world):
    if host := _pick_host(world):
        host.link.stalled_until = max(host.link.stalled_until, world.loop.now + world.random.uniform(0.05, 3))
    return int(not world.is_calm)


def lose_a_message(world):
    if host := _pick_host(world):
        host.link.drop_next = True
    return 0  # the loss itself allows one


def pause_supervisor(world):
    world.loop.pause_supervisor(world.random.choice([2, 15, 60]))
    world.was_paused = True
    return int(not world.is_calm)  # a timeout of the machine's may pass meanwhile


WEIGHTS = {
    kill_worker: 16,
    freeze_worker: 4,
    hang_with_heartbeat: 4,
    leave_worker_unreapable: 3,
    break_gpu: 5,
    keep_devices_busy: 3,
    give_notice: 8,
    kill_host: 8,
    cut_off_host: 3,
    partition: 4,
    evict_host: 5,
    kill_supervisor: 8,
    kill_agent: 5,
    kill_fork_server: 5,
    freeze_fork_server: 2,
    kill_checkpoint_writer: 3,
    fail_writes: 5,
    slow_down_a_write: 2,
    delay_messages: 8,
    lose_a_message: 4,
    pause_supervisor: 1,
}
