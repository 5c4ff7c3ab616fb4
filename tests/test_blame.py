import pytest

from elastic_fsm import load_policy
from elastic_fsm.machine.blame import (
    Diagnosis,
    ErrorTrait,
    FailureContext,
    FailureReport,
    LostWith,
    Suspects,
    WorkerStatus,
    diagnose_failure,
    diagnose_hang,
    error_traits,
    offered_slices,
)
from elastic_fsm.machine.timing import heartbeat_interval, silence_limit
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime.error_to_event import describe_fault

POLICY = load_policy("pause_resume")
RULES = POLICY.healing.blame
FIRST_START, RESTART, RUNNING = FailureContext(False, False), FailureContext(True, False), FailureContext(True, True)


class JaxRuntimeError(RuntimeError):
    pass


def raised(rank, error, *traits):
    error = JaxRuntimeError(error) if isinstance(error, str) else error
    fault = describe_fault(POLICY, error, None)
    return FailureReport(rank, rank, fault.kind, fault.message, fault.rule, error_traits(error).union(traits))


def died(rank, code, lost_with=None):
    return FailureReport(rank, rank, Trigger.SLICE_DOWN, "died", has_died=True, exit_code=code, lost_with=lost_with)


def judge(*reports, history=RUNNING):
    diagnosis = diagnose_failure(RULES, reports, history)
    return diagnosis.kind, diagnosis.rank, sorted(diagnosis.down), sorted(diagnosis.faulty)


PEER_ERROR = "UNKNOWN: Gloo all-reduce failed: Connection reset by peer"
ECC_ERROR = "INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error encountered"


def test_a_kill_explains_the_errors_and_aborts_that_came_before_it():
    assert judge(raised(1, PEER_ERROR), died(2, -6), died(0, -9)) == ("slice_down", 0, [0], [])


def test_two_kills_take_down_both_slices():
    assert judge(died(2, -9), died(0, -6), died(1, -11)) == ("slice_down", 2, [1, 2], [])


def test_an_abort_is_blamed_only_if_nothing_else_explains_it():
    assert judge(raised(0, PEER_ERROR), died(1, -6)) == ("slice_down", 1, [1], [])


def test_a_death_whose_exit_code_has_not_come_is_not_blamed_beside_a_kill():
    assert judge(died(1, None), died(0, -9)) == ("slice_down", 0, [0], [])


def test_a_peers_connection_error_blames_nobody():
    assert judge(raised(1, PEER_ERROR)) == ("slice_down", 1, [], [])


def test_a_bug_outranks_the_connection_errors_that_it_causes():
    assert judge(raised(0, PEER_ERROR), raised(1, ZeroDivisionError())) == ("fatal", 1, [], [])


@pytest.mark.parametrize("helper", LostWith)
def test_workers_that_went_with_a_helper_are_not_blamed(helper):
    assert judge(died(0, -9, helper), died(1, -6))[2:] == ([], [])


@pytest.mark.parametrize("text", [ECC_ERROR, "INTERNAL: CUDA error: uncorrectable NVLink error detected"])
@pytest.mark.parametrize("history", [FIRST_START, RUNNING])
def test_a_hardware_error_marks_the_slice_that_raised_it(text, history):
    assert judge(raised(0, PEER_ERROR), raised(2, text), history=history) == ("slice_down", 2, [2], [2])


def test_a_hardware_error_that_quotes_another_process_marks_nobody():
    assert judge(raised(0, f"{ECC_ERROR} Error reported from /job:jax_worker/task:2"))[2:] == ([], [])


NO_DEVICES = [
    RuntimeError("Unable to initialize backend 'tpu': UNKNOWN: open(/dev/vfio/0): Device or resource busy"),
    RuntimeError("ABORTED: The TPU is already in use by process with pid 7"),
    JaxRuntimeError("FAILED_PRECONDITION: No visible GPU devices."),
]


@pytest.mark.parametrize("error", NO_DEVICES)
def test_missing_devices_at_a_restart_are_that_hosts_fault(error):
    assert judge(raised(1, error), history=RESTART) == ("slice_down", 1, [1], [])


@pytest.mark.parametrize("history", [FIRST_START, RUNNING])
def test_missing_devices_at_any_other_time_are_a_bug(history):
    assert judge(raised(1, NO_DEVICES[2]), history=history) == ("fatal", 1, [], [])


@pytest.mark.parametrize(("unreaped", "kind"), [({1}, "slice_down"), ({0}, "out_of_memory")])
def test_no_memory_at_a_restart_is_a_hosts_fault_only_beside_an_unreaped_worker(unreaped, kind):
    report = raised(1, "RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
    assert judge(report, history=FailureContext(True, False, frozenset(unreaped)))[0] == kind


@pytest.mark.parametrize(("history", "faulty"), [(FIRST_START, []), (RESTART, [1])])
def test_a_device_check_that_cannot_compile_is_the_installations_fault_only_at_first(history, faulty):
    report = raised(1, "INTERNAL: libdevice not found", ErrorTrait.FAILED_DEVICE_CHECK)
    assert judge(report, history=history)[3] == faulty


def hang(*workers):
    """Each is its step, its location, and whether it is silent."""
    diagnosis = diagnose_hang([WorkerStatus(rank, rank, *each) for rank, each in enumerate(workers)], "the limit")
    return sorted(diagnosis.down), diagnosis.lagging


@pytest.mark.parametrize(
    ("workers", "down", "lagging"),
    [
        ([(5, "a", False), (5, "a", True)], [1], None),
        ([(5, "a", True), (5, "a", True)], [], None),
        ([(5, "a", True)], [0], None),
        ([(6, "a", False), (5, "a", False)], [], 1),
        ([(5, "a", False), (5, "b", False), (5, "a", False)], [], 1),
        ([(5, "a", False), (5, "b", False)], [], None),
        ([(6, "a", False), (5, "a", False), (5, "a", False)], [], None),
    ],
    ids=["one silent", "all silent", "alone", "behind", "elsewhere", "no majority", "two behind"],
)
def test_who_is_blamed_for_a_hang(workers, down, lagging):
    assert hang(*workers) == (down, lagging)


@pytest.mark.parametrize(
    ("laggards", "avoided"), [([1], set()), ([1, 1], {1}), ([1, 2, 1], set()), ([None] * 2, set())]
)
def test_a_slice_is_avoided_after_it_was_behind_in_two_hangs_in_a_row(laggards, avoided):
    suspects = Suspects()
    for lagging in laggards:
        suspects = suspects.after_diagnosis(RULES, Diagnosis(Trigger.HANG, "", lagging=lagging), now=0)
    assert (suspects.at(599), suspects.at(600)) == (avoided, set())


def test_a_slice_on_new_hosts_is_no_longer_suspect():
    assert Suspects().avoiding(RULES, frozenset({1, 2}), now=0).after_replacement(1).at(0) == {2}


@pytest.mark.parametrize(("fewest", "offered"), [(2, {0, 2}), (3, {0, 1, 2})])
def test_a_suspect_slice_is_offered_only_if_the_job_needs_it(fewest, offered):
    assert offered_slices(frozenset({0, 1, 2}), frozenset({1}), fewest) == offered


@pytest.mark.parametrize("workers", [1, 100, 1024])
@pytest.mark.parametrize("limit", [0.1, 600, float("inf")])
def test_heartbeats_are_bounded_in_all_and_a_few_late_ones_are_no_freeze(workers, limit):
    interval = heartbeat_interval(POLICY, workers)
    assert workers / interval == pytest.approx(min(4 * workers, 400))
    assert 4 * interval <= silence_limit(POLICY, workers, limit) < 11


def test_no_more_suspects_are_offered_than_the_job_needs():
    assert offered_slices(frozenset({0, 1, 2, 3}), frozenset({1, 2, 3}), fewest=2) == {0, 1}


@pytest.mark.parametrize(
    ("ranks", "has_stepped", "kind"),
    [([1], False, Trigger.SLICE_DOWN), ([1, 0], False, Trigger.FATAL), ([1], True, Trigger.FATAL)],
    ids=["only on the new host", "on a tried host too", "after the first step"],
)
def test_a_bug_is_a_new_hosts_fault_only_if_it_alone_cannot_start(ranks, has_stepped, kind):
    reports = [raised(rank, ModuleNotFoundError("No module named 'mylib'")) for rank in ranks]
    diagnosis = diagnose_failure(RULES, reports, FailureContext(True, has_stepped, untried=frozenset({1})))
    assert (diagnosis.kind, diagnosis.down) == (kind, {1} if kind is Trigger.SLICE_DOWN else set())
