"""Tells the hang detector which limit applies to what an attempt is doing."""

from elastic_fsm.machine.step_limit import LearnedLimit
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.runtime.watchdog import TimeLimit
from elastic_fsm.training.run_context import RunContext


class TimeLimits:
    def __init__(self, run: RunContext, attempt: int) -> None:
        self._run = run
        self._attempt = attempt
        self._learned: LearnedLimit | None = None
        self._is_first_step = True
        self._is_granted = False  # this step has a limit of its own
        self._is_learning = False  # under `auto`, the learned limit does not apply yet
        self._is_tracing = False  # a kept program's check may hold up any step

    def begin(self, step: int, longest_step: float, hung_at: int | None) -> None:
        if (timeouts := self._run.policy.timeouts).learns_step:
            self._learned = LearnedLimit(timeouts, step, longest_step, hung_at)
            self._is_learning = True

    @property
    def longest_step(self) -> float:
        return self._learned.longest if self._learned else 0.0

    def apply(self, key: str, times: int = 1, waits_for_peers: bool = False) -> None:
        """Restarts the clock under the policy's `timeouts.<key>`."""
        policy = self._run.policy
        seconds = getattr(policy.timeouts, key) * times
        self._run.watchdog.watch(TimeLimit(self._attempt, seconds, policy.cite(f"timeouts.{key}"), waits_for_peers))

    def apply_step_limit(self) -> None:
        self._is_tracing = self._run.program_checks.are_pending
        if self._is_first_step or self._is_learning or self._is_tracing:
            self.apply("first_step")
        elif self._learned:
            self._watch_for(self._learned.seconds, "`timeouts.step: auto`")
        else:
            self.apply("step")

    def grant(self, seconds: float, granted_by: str) -> None:
        """Replaces the limit until this step is over."""
        self._watch_for(seconds, granted_by)
        self._is_granted = True

    def tightens_at(self, step: int) -> bool:
        """Whether a longer limit ends at this step. The devices must then finish their work under that one."""
        if self._is_first_step or self._is_granted:
            return True
        return self._is_learning and self._learned is not None and self._learned.applies_at(step)

    def after_burst(self, first: int, end: int, seconds: float) -> None:
        learned = None if self._is_granted else self._learned
        has_grown = learned is not None and learned.learn(first, seconds, self._is_tracing)
        if has_grown or self.tightens_at(end) or self._is_tracing:
            self._is_first_step = False
            self._is_granted = False
            self._is_learning = self._learned is not None and not self._learned.applies_at(end)
            self.apply_step_limit()

    def _watch_for(self, seconds: float, granted_by: str) -> None:
        self._run.watchdog.watch(TimeLimit(self._attempt, seconds, f"{granted_by} gave it {format_duration(seconds)}"))
