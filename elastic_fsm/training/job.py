"""What the user hands to a run, and what the run hands to each step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Protocol

from elastic_fsm.policy.quantities import parse_duration

if TYPE_CHECKING:
    import jax


class StepControls(Protocol):
    """What a step may ask of its attempt."""

    def finish(self) -> None: ...
    def allow(self, seconds: float, giver: str = ...) -> None: ...
    def log(self, values: dict[str, Any]) -> None: ...
    def notice(self, index: int) -> None: ...


@dataclass(eq=False)
class Context:
    """Given to `step_fn`, `init_fn` and the hooks. Each attempt has a new one."""

    step: int
    attempt: int
    slices: tuple[int, ...]
    total_slices: int
    devices: list[Any]
    mesh: jax.sharding.Mesh
    data: Any
    _controls: StepControls

    def finish(self) -> None:
        """Makes this step the last."""
        self._controls.finish()

    def allow(self, duration: str | float) -> None:
        """Gives this step that long from now, in place of its timeout: `"45m"`, `"never"` or seconds."""
        seconds = parse_duration(duration) if isinstance(duration, str) else float(duration)
        if not seconds > 0:
            raise ValueError(f"ctx.allow needs a duration above zero, not {duration!r}")
        self._controls.allow(seconds)

    def log(self, /, **values: Any) -> None:
        """Hands values to the listeners once they are computed. Never waits for a device."""
        self._controls.log(values)

    def scale(self, value: Any) -> Any:
        """`value * len(slices) / total_slices`. An int stays an int, and raises if that is inexact."""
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
    """The user's code. `run_with_policy` explains each part."""

    step_fn: Callable[[Any, Context], Any]
    init_fn: Callable[[Context], Any] | None
    num_steps: int | None
    data: Callable[[Context], Any] | None
    probe: Callable[[], Iterable[int]] | None
    mesh: Callable[[Any], jax.sharding.Mesh] | None
    shardings: Callable[[jax.sharding.Mesh, Any], Any] | None
    on_attempt: Callable[[Context], object] | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "num_steps" and not callable(value) and (value is not None or name == "step_fn"):
                raise TypeError(f"{name} must be a function, not {type(value).__name__}")
        if self.num_steps is not None:
            require_count("num_steps", self.num_steps, minimum=0)


def require_count(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number or None, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")


@dataclass(frozen=True)
class Result:
    state: Any
    step: int
