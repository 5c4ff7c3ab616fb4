"""Puts the real pathwaysutils and our drop-in through the same faults, and compares what the caller sees.

Each `test_defect_*` shows a place where ours differs on purpose.
"""

import contextlib
import inspect
import threading
import time
import warnings
from types import SimpleNamespace

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pathwaysutils.elastic import elastic as their_elastic
from pathwaysutils.elastic import manager as their_manager

from elastic_fsm.compat import elastic, manager

THEIRS = SimpleNamespace(manager=their_manager, elastic=their_elastic)
OURS = SimpleNamespace(manager=manager, elastic=elastic)
DEVICES = [SimpleNamespace(slice_index=index // 2, id=index) for index in range(6)]
ALL = frozenset(range(3))
ERRORS = {
    "lost": lambda: jax.errors.JaxRuntimeError("DATA_LOSS: a slice is gone"),
    "late": lambda: jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED: no answer"),
    "vague": lambda: jax.errors.JaxRuntimeError("INTERNAL: something broke"),
    "odd": lambda: jax.errors.JaxRuntimeError("UNKNOWN: something else"),
    "invalid": lambda: jax.errors.JaxRuntimeError("INVALID_ARGUMENT: wrong positional_parameters"),
    "memory": lambda: jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes"),
    "bug": lambda: KeyError("bug"),
    "interrupt": KeyboardInterrupt,
    "exit": lambda: SystemExit(3),
    # Only the tests of defects use these.
    "compile": lambda: jax.errors.JaxRuntimeError("INTERNAL: Mosaic failed to compile TPU kernel: bad layout"),
    "unavailable": lambda: jax.errors.JaxRuntimeError("UNAVAILABLE: Socket closed"),
    "wrapped": lambda: wrapped(ERRORS["lost"]()),
}


def wrapped(cause):
    error = RuntimeError("the save failed")
    error.__cause__ = cause
    return error


def attempt(function=None, before=None, callback=None, again=True, polls=()):
    """Scripts one attempt: what the function and each callback raise, and what the probe answers beforehand."""
    return {"function": function, "before": before, "callback": callback, "again": again, "polls": polls}


def record_calls(library, attempts, decorator="elastic_retry", hooks=("before", "callback"), probe=None, **options):
    """Runs the scripted attempts under one library, and returns every call and result that the caller sees."""
    seen, script, now = [], iter(attempts), SimpleNamespace(step=attempt(), polls=[], waiting=False)

    def health(slice_to_devices=None, checker=None):
        if "monitor" in threading.current_thread().name:
            return frozenset()
        if now.waiting is None:  # a probe after the attempt has failed, to explain its error
            return ALL
        return probe() if probe and now.waiting else frozenset(now.polls.pop(0)) if now.polls else ALL

    def advance():
        now.step = next(script, attempt())
        now.polls, now.waiting = list(now.step["polls"]), True

    def act(part, *details):
        seen.append(
            (part, *details, set(elastic_manager.active_slice_indices), set(elastic_manager.inactive_slice_indices))
        )
        if part != "callback":
            now.waiting, now.polls = None, []
        if (fault := now.step[part]) == "grow":
            raise library.manager.ScaleUpSignalError
        if fault:
            raise ERRORS[fault]()
        return "result"

    def stop_trace():
        seen.append("stop_trace")
        ended.update(now.step)
        advance()
        raise RuntimeError("No profile started")

    def callback():
        seen.append(
            ("callback", set(elastic_manager.active_slice_indices), set(elastic_manager.available_inactive_slices))
        )
        if ended["callback"]:
            raise ERRORS[ended["callback"]]()

    def retry_policy(number, error):
        seen.append(("retry_policy", number, type(error).__name__, str(error)))
        return ended["again"]

    @contextlib.contextmanager
    def default_device(device):
        seen.append(("default_device", device.id))
        yield

    ended = {}
    given_hooks = {
        "before": ("pre_callback", lambda: act("before")),
        "callback": ("on_elastic_event_callback", callback),
    }
    options |= dict((given_hooks | {"again": ("retry_policy", retry_policy)})[hook] for hook in hooks)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True, action="always") as caught:
        patch.setattr(library.elastic, "get_active_slice_indices", health)
        patch.setattr(jax, "default_device", default_device)
        patch.setattr(jax.profiler, "stop_trace", stop_trace)
        elastic_manager = library.manager.Manager(DEVICES)
        advance()
        try:
            train = getattr(elastic_manager, decorator)(**{"poll_interval": 0.001} | options)
            seen.append(train(lambda *args, **kwargs: act("function", args, kwargs))(1, b=2))
        except BaseException as error:
            own_text = "" if isinstance(error, TimeoutError) else str(error)
            seen.append((type(error).__name__, own_text, repr(error.__cause__)))
    return [*seen, [warning.category for warning in caught if warning.filename == __file__]]


faults = st.sampled_from(["lost"] * 4 + ["grow"] * 3 + ["late", "vague"] * 2 + [*ERRORS][3:9] + [None])
attempts = st.builds(
    attempt,
    faults,
    before=st.sampled_from([None] * 8 + ["lost", "grow", "bug"]),
    callback=st.sampled_from([None] * 12 + ["bug", "invalid"]),
    again=st.sampled_from([True] * 5 + [False]),
    polls=st.lists(st.frozensets(st.integers(0, 2)), max_size=3),
)
limits, timeouts = st.integers(0, 6), st.sampled_from([None, None, None, 600, -1])
calls = st.one_of(
    st.fixed_dictionaries(
        {"hooks": st.sets(st.sampled_from(["before", "callback", "again"]))},
        optional={"max_retries": limits, "minimum_slice_count": st.integers(1, 3), "timeout": timeouts},
    ),
    st.fixed_dictionaries({"hooks": st.just(["before", "callback", "again"]), "minimum_slice_count": st.just(2)}),
    st.fixed_dictionaries({"decorator": st.just("pause_resume"), "max_retries": limits, "timeout": timeouts}),
    st.fixed_dictionaries({"decorator": st.just("replica_resize"), "max_resizes": limits}),
)


@settings(max_examples=3 * settings.default.max_examples)
@given(st.lists(attempts, max_size=8), calls)
def test_the_same_calls_come_in_the_same_order_and_end_the_same_way(script, call):
    assert record_calls(OURS, script, **call) == record_calls(THEIRS, script, **call)


def test_a_wait_that_runs_out_is_the_same():
    theirs, ours = (record_calls(library, [], probe=lambda: {0}, timeout=0.05) for library in (THEIRS, OURS))
    assert theirs == ours == [("TimeoutError", "", "None"), []]


def public(thing):
    return {name: value for name, value in vars(thing).items() if not name.startswith("_")}


def positional_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters if each.kind is not each.KEYWORD_ONLY]


@pytest.mark.parametrize("module", ["manager", "elastic"])
def test_every_public_name_is_there_with_its_signature(module):
    theirs, ours = getattr(THEIRS, module), getattr(OURS, module)
    own = {name: value for name, value in public(theirs).items() if getattr(value, "__module__", "") == theirs.__name__}
    assert len(own) >= 4 and own.keys() <= set(ours.__all__)
    for name, value in own.items():
        our_value = getattr(ours, name)
        if not isinstance(value, type):
            assert positional_parameters(our_value) == positional_parameters(value), name
        elif issubclass(value, Exception):
            assert our_value.__bases__ == value.__bases__
        else:
            assert positional_parameters(our_value) == positional_parameters(value) and inspect.isabstract(
                our_value
            ) == inspect.isabstract(value)
            for member, part in public(value).items():
                assert type(getattr(our_value, member)) is type(getattr(value, member)), member
                assert not callable(part) or positional_parameters(getattr(our_value, member)) == positional_parameters(
                    part
                ), member


@given(st.frozensets(st.integers(0, 2)), st.sampled_from([0, 6, 7, 1.5, True, "6", None]))
def test_the_attributes_agree(active, amount):
    def view(library):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(library.elastic, "get_active_slice_indices", lambda *args, **kwargs: {0})
            elastic_manager = library.manager.Manager(DEVICES)
        first, elastic_manager.available_inactive_slices = elastic_manager.active_slice_indices, frozenset({1, 2})
        elastic_manager.active_slice_indices = set(active)
        names = [*THEIRS.manager.Manager.__annotations__, "active_devices", "total_slice_count", "active_slice_count"]
        seen = [first, *(getattr(elastic_manager, name) for name in names if not name.startswith("_"))]
        for ask in (lambda: elastic_manager.default_device, lambda: elastic_manager.scale_by_active_slices(amount)):
            try:
                seen.append(repr(ask()))
            except ValueError as error:
                seen.append(str(error).split()[0])
        return seen

    assert view(OURS) == view(THEIRS)


def outcomes(script, **options):
    """How the script ends under pathwaysutils and under ours: "result", or the name of the exception."""
    last = (record_calls(library, script, max_retries=2, **options)[-2] for library in (THEIRS, OURS))
    return tuple(ending if ending == "result" else ending[0] for ending in last)


def test_defect_a_compile_error_is_not_a_lost_slice():
    assert outcomes([attempt("compile")]) == ("result", "JaxRuntimeError")


def test_defect_unavailable_is_a_lost_slice():
    assert outcomes([attempt("unavailable")]) == ("JaxRuntimeError", "result")


def test_defect_a_wrapped_error_is_a_lost_slice():
    assert outcomes([attempt("wrapped")]) == ("RuntimeError", "result")


def test_defect_a_slice_error_in_the_event_callback_does_not_escape():
    assert outcomes([attempt("lost", callback="lost")]) == ("JaxRuntimeError", "result")


def test_defect_a_timeout_interrupts_a_probe():
    theirs = record_calls(THEIRS, [], probe=lambda: time.sleep(0.1) or ALL, timeout=0.01)
    ours = record_calls(OURS, [], probe=(never := threading.Event()).wait, timeout=0.01)
    never.set()
    assert (theirs[-2], ours[-2][0]) == ("result", "TimeoutError")


def test_defect_a_timeout_as_long_as_the_poll_waits():
    script = [attempt(polls=[{0}])]
    assert record_calls(THEIRS, script, timeout=10, poll_interval=10)[-2][0] == "TimeoutError"
    policy = elastic.retry_table(3, 3, poll_interval=10, timeout=10)
    assert (policy.slices.poll_interval, policy.timeouts.wait) == (9, 10)


def test_defect_a_minimum_above_the_total_is_refused():
    assert outcomes([], minimum_slice_count=4, timeout=0.01) == ("TimeoutError", "ValueError")


def test_defect_an_error_in_dispatching_a_probe_only_marks_its_slice(monkeypatch):
    def fail(*arguments):
        raise ERRORS["lost"]()

    slices = {0: jax.devices()[:2], 1: jax.devices()[2:4]}
    monkeypatch.setattr(their_elastic.DefaultSliceHealthChecker, "_simple_execution", fail)
    with pytest.raises(jax.errors.JaxRuntimeError):
        their_elastic.get_active_slice_indices(slices)
    assert elastic.get_active_slice_indices(slices | {1: [object()]}) == {0}  # no computation can start there


def test_defect_a_manager_works_on_cpu_devices():
    with pytest.raises(AttributeError):
        their_manager.Manager()
    assert manager.Manager().active_devices == jax.devices()
