"""What `elastic-fsm ctl` needs of the supervisor."""

import asyncio
import functools
from pathlib import Path

from elastic_fsm.control.server import ControlTarget
from elastic_fsm.machine.events import Event
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.supervisor.core import Supervisor


def control_target(supervisor: Supervisor) -> ControlTarget:
    """Call it on the event loop."""
    loop = asyncio.get_running_loop()

    def post(event: Event) -> None:
        loop.call_soon_threadsafe(supervisor.post, event)

    return ControlTarget(
        post,
        obstacle=functools.partial(_obstacle, supervisor),
        slice_names=lambda: dict(supervisor.state.assembly.indices),
        has_freed_devices=lambda: supervisor.executor.has_freed_devices,
        total_slices=supervisor.state.job.slices,
    )


def _obstacle(supervisor: Supervisor, kind: Trigger) -> str | None:
    attempt = supervisor.executor.attempt
    if kind is Trigger.CTL_CHECKPOINT and attempt and attempt.saves_itself:
        return "this script writes its own checkpoints, so it cannot be asked for one"
    return _syntax_error(Path(supervisor.state.job.command[0])) if kind is Trigger.CTL_RESTART else None


def _syntax_error(script: Path) -> str | None:
    """New workers would fail on it, and a bug ends the run."""
    try:
        compile(script.read_bytes(), script, "exec")
    except (SyntaxError, ValueError) as error:
        return f"the workers go on, since the edited script cannot run: {error}"
    except OSError:  # a module, or a script that only the hosts have
        pass
    return None
