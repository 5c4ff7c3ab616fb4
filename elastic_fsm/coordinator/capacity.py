"""Works out, before the first step, whether the snapshots can fit in memory and the kept checkpoints on the disk."""

import collections
from collections.abc import Iterator, Sequence

from elastic_fsm.coordinator.hosts import Participant
from elastic_fsm.machine.schedule import snapshot_generations
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, format_bytes
from elastic_fsm.rpc.snapshot_messages import StateSized
from elastic_fsm.rpc.storage_messages import CheckpointFound


def memory_warnings(
    policy: Policy, workers: Sequence[Participant], sizes: Sequence[StateSized], domains: int
) -> Iterator[str]:
    """At most one warning, which names the first host that is short."""
    own = collections.Counter[str]()
    for worker, size in zip(workers, sizes, strict=True):
        own[worker.agent.name] += size.own_bytes
    state_bytes, all_workers = sizes[0].total_bytes, sum(own.values())
    # Shards that are in enough places already are not copied, and slices on one host share their copies.
    replicas = 0 if len(own) == 1 else max(0, state_bytes * min(policy.snapshot.copies, domains) - all_workers)
    generations = 1 if policy.snapshot.every.never else snapshot_generations(policy, state_bytes)
    for worker, size in zip(workers, sizes, strict=True):
        needed = generations * (own[worker.agent.name] + replicas // len(own))
        if size.free_memory is not None and needed > size.free_memory:
            advice = "use more hosts, lower snapshot.copies," if replicas else "use more hosts,"
            yield (
                f"snapshots will need {format_bytes(needed)} of memory on {worker.agent.name}, which has "
                f"{format_bytes(size.free_memory)} free; {advice} or set snapshot.every to never"
            )
            return


def disk_warnings(policy: Policy, size: StateSized, found: CheckpointFound) -> Iterator[str]:
    """With no `num_steps`, it counts only the checkpoints that are known to be kept."""
    rules, steps = policy.checkpoint, size.steps_left or 0
    permanent = steps // rules.keep_every.steps
    best = rules.keep_best.count if rules.keep_best.by else 0
    kept = (2 if rules.keep == NEVER else rules.keep) + permanent + best
    if rules.keep == NEVER:
        kept = max(kept, steps // rules.every.steps + found.count)
    to_come = kept + 1 - min(found.count, rules.keep)  # one more is written before the oldest is deleted
    if size.steps_left is not None and rules.every.seconds == NEVER:
        to_come = min(to_come, steps // rules.every.steps + permanent + 1)
    if found.free_bytes is not None and to_come * size.total_bytes > found.free_bytes:
        counts = {"keep": rules.keep, "keep_every": permanent, "keep_best.count": best}
        keeps_most = max(counts, key=counts.__getitem__)
        yield (
            f"the checkpoints to come need {format_bytes(int(to_come) * size.total_bytes)} ({to_come:.0f} of "
            f"{format_bytes(size.total_bytes)} each), and the disk has {format_bytes(found.free_bytes)} free; "
            f"keep fewer ({policy.cite(f'checkpoint.{keeps_most}')}), or choose another checkpoint_dir"
        )
