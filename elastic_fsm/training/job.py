"""What the user gives to a run (`TrainingJob`), what each step is given (`Context`), and what a run returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Protocol

from elastic_fsm.policy.quantities import parse_duration

if TYPE_CHECKING:
    from pathlib import Path

    import jax

MAX_REASON_LENGTH = 500


class StepControls(Protocol):
    """The methods of the running attempt that `Context` and `elastic_fsm.testing` call."""

    def finish(self) -> None:
        """Makes the current step the last."""

    def allow(self, seconds: float, granted_by: str = ...) -> None:
        """Replaces the current step's timeout. `granted_by` names the caller in the message about a hang."""

    def log(self, values: dict[str, Any]) -> None:
        """Queues values for the listeners."""

    def checkpoint(self) -> None:
        """Has a checkpoint written after the current step."""

    def reject(self, reason: str) -> None:
        """Declares the current step's result bad."""

    def slow_down_probe(self, index: int, factor: float) -> None:
        """Makes the timed probe of this slice seem to take that many times as long."""

    def notice(self, index: int) -> None:
        """Reports a preemption notice for this slice, and waits until the state machine has handled it."""


@dataclass(eq=False)
class Context:
    """Describes the current attempt to `step_fn`, `init_fn` and the hooks. Each attempt has a new one.

    Attributes:
        step: The number of steps completed, which is also the index of the current step.
        attempt: The attempt's number, from 1. Every recovery or resize starts a new attempt.
        slices: The ids of the slices that this attempt runs on.
        total_slices: The number of slices in the job, active or not.
        devices: The devices of the active slices.
        mesh: The mesh over those devices.
        data: The iterator from `data=`, at the position of this step; otherwise None.
        run_dir: The run directory, or None if the run has none.
        restoring: True while `init_fn` is called only for the structure of its state, whose values are then restored.
    """

    step: int
    attempt: int
    slices: tuple[int, ...]
    total_slices: int
    devices: list[Any]
    mesh: jax.sharding.Mesh
    data: Any
    _controls: StepControls
    run_dir: Path | None = None
    restoring: bool = False
    _steps_skipped: int = 0

    @property
    def data_step(self) -> int:
        """`step`, plus the steps' worth of data skipped so far. Choose a batch by this, if you choose it by index."""
        return self.step + self._steps_skipped

    def reject(self, reason: str = "") -> None:
        """Declares this step's result bad, as a NaN in a watched value would. The run goes back to a good save."""
        self._controls.reject(str(reason)[:MAX_REASON_LENGTH])

    def finish(self) -> None:
        """Makes this step the last. The run then saves and completes."""
        self._controls.finish()

    def checkpoint(self) -> None:
        """Has the state that this step returns written as a checkpoint. `Listener.on_checkpoint` says when it is."""
        self._controls.checkpoint()

    def allow(self, duration: str | float) -> None:
        """Gives this step that long from now, in place of its usual timeout: `"45m"`, `"never"` or seconds."""
        seconds = parse_duration(duration) if isinstance(duration, str) else float(duration)
        if not seconds > 0:
            raise ValueError(f"ctx.allow needs a duration above zero, not {duration!r}")
        self._controls.allow(seconds)

    def log(self, /, **values: Any) -> None:
        """Sends values to the listeners once the devices have computed them. Never waits for a device."""
        self._controls.log(values)

    def scale(self, value: Any) -> Any:
        """Scales a full-size quantity, such as the global batch, to the active slices.

        Returns `value * len(slices) / total_slices`. An int stays an int, and raises `ValueError` if the division is
        not exact.
        """
        active, total = len(self.slices), self.total_slices
        if not isinstance(value, Integral):
            return value if active == total else value * active / total
        if int(value) * active % total:
            raise ValueError(
                f"{value} * {active} / {total} slices is not a whole number; "
                f"use a multiple of {total}, or list the sizes that work in slices.sizes"
            )
        return int(value) * active // total


@dataclass(frozen=True)
class TrainingJob:
    """The user's functions and step count. `run_with_policy` documents each field."""

    step_fn: Callable[[Any, Context], Any]
    init_fn: Callable[[Context], Any] | None = None
    num_steps: int | None = None
    data: Callable[[Context], Any] | None = None
    probe: Callable[[], Iterable[int]] | None = None
    mesh: Callable[[Any], jax.sharding.Mesh] | None = None
    shardings: Callable[[jax.sharding.Mesh, Any], Any] | None = None
    on_attempt: Callable[[Context], object] | None = None
    allow_new_leaves: bool = False
    is_attached: bool = False  # under `attach`: the user's code runs the steps, and says when they are done

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if (
                name not in ("num_steps", "allow_new_leaves", "is_attached")
                and not callable(value)
                and (value is not None or name == "step_fn")
            ):
                raise TypeError(f"{name} must be a function, not {type(value).__name__}")
        if self.num_steps is not None:
            require_count("num_steps", self.num_steps, minimum=0)


def require_count(name: str, value: object, minimum: int) -> None:
    """Raises unless the argument called `name` is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number or None, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")


@dataclass(frozen=True)
class Result:
    """What a completed run returns: the final state, and the number of steps completed."""

    state: Any
    step: int
