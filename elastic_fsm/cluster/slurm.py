"""Asks Slurm whether the job's allocation can still run it. The batch script starts the agents, and requeues."""

import asyncio
import os
import re
import subprocess
from collections.abc import Callable, Collection, Sequence

from elastic_fsm.cluster.joins import JoinedCluster
from elastic_fsm.machine import events
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import State
from elastic_fsm.supervisor.core import Supervisor

_CHECK_SECONDS = 1.0  # how often `is_short` is called
_QUERY_SECONDS = 10.0  # the least time between two queries, because all of a cluster's users share its controller
_SCONTROL_TIMEOUT_SECONDS = 60.0


class SlurmCluster(JoinedCluster):
    """Passes the end of the allocation on to the machine, as it would a signal to leave."""

    async def start(self, supervisor: Supervisor) -> None:
        await super().start(supervisor)
        supervisor.state.tasks.spawn(self._watch_allocation(supervisor))

    async def _watch_allocation(self, supervisor: Supervisor) -> None:
        def is_short() -> bool:
            return supervisor.driver.state.phase is State.WAITING_FOR_SLICES

        job = supervisor.state.job
        reason = await wait_until_allocation_ends(self._policy, job.slices, job.workers_per_slice or 1, is_short)
        supervisor.post(events.Signalled(f"word that {reason}"))


async def wait_until_allocation_ends(
    policy: Policy, slices: int, workers_per_slice: int, is_short: Callable[[], bool]
) -> str:
    """Returns the reason, once Slurm shows that the job is being preempted, or that too few of its nodes are left.

    Slurm is asked only while `is_short()`, which says that the job is waiting for slices. It never adds a node to a
    running job, so to wait longer would not help.
    """
    needed = min(policy.sizes(slices))
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        if is_short():
            try:
                if reason := await _reason_to_end(slices, workers_per_slice, needed):
                    return reason
            except (OSError, subprocess.CalledProcessError):
                pass  # jobs outlive a controller that is down or busy, so ask again
            await asyncio.sleep(_QUERY_SECONDS)


async def _reason_to_end(slices: int, workers_per_slice: int, needed: int) -> str | None:
    job = await _scontrol("show", "job", os.environ.get("SLURM_JOB_ID", "0"))
    if re.search(r"\sPreemptTime=\d", job):
        return "Slurm is preempting the job"
    if not (node_list := re.search(r"\sNodeList=([^\s(]+)", job)):
        return None
    at_start = (await _scontrol("show", "hostnames")).split()  # SLURM_JOB_NODELIST, which a failure does not change
    remaining = set((await _scontrol("show", "hostnames", node_list[1])).split())
    whole = _count_whole_slices(at_start, remaining, slices, workers_per_slice)
    if whole < needed:
        return f"the allocation still has the nodes of {whole} of its {slices} slices, and the job needs {needed}"
    return None


def _count_whole_slices(nodes: Sequence[str], remaining: Collection[str], slices: int, workers_per_slice: int) -> int:
    """Places the agents as the batch script does: in order, and sharing nodes if there are fewer nodes than agents."""
    agents = slices * workers_per_slice
    lost = (agent for agent in range(agents) if nodes[agent * len(nodes) // agents] not in remaining)
    return slices - len({agent // workers_per_slice for agent in lost})


async def _scontrol(*words: str) -> str:
    """Returns what `scontrol` prints. No thread waits for it, so a silent controller cannot delay the exit."""
    process = await asyncio.create_subprocess_exec(
        "scontrol", *words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), _SCONTROL_TIMEOUT_SECONDS)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "scontrol")
    return output.decode(errors="replace")
