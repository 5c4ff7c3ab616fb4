"""How exceptions and pasted messages are classified."""

import errno
import json
import re
from pathlib import Path

import jax
import pytest
from jax.errors import JaxRuntimeError
from jax.experimental import checkify

from elastic_fsm.machine import error_families as families
from elastic_fsm.machine.classification import MAX_ERRORS, Classification, classify, classify_text
from elastic_fsm.policy.error_rules import ErrorRule
from elastic_fsm.policy.vocabulary import ErrorKind

SAMPLE = Path(__file__).parents[2] / "shared/data/errors.jsonl"
MANUAL = Path(__file__).parents[1] / "docs/errors.md"
TABLES = (*families.BY_CLASS, *families.BY_CAUSE, *families.STORAGE, *families.RUNTIME)


def named(name, message="", base=Exception):
    """An exception of a class with this name, for libraries that are not installed here."""
    return type(name, (base,), {})(message)


def loss():
    return JaxRuntimeError("DATA_LOSS: slice 1 is gone")


def caused(error, cause):
    error.__cause__ = cause
    return error


def while_handling(error, handled):
    error.__context__ = handled
    return error


MESSAGES = {
    "slice_down": [
        "DATA_LOSS: anything",
        "Data loss: anything",
        "INTERNAL: Error dispatching computation: DATA_LOSS: anything",
        "UNAVAILABLE: Socket closed",
        "UNAVAILABLE: worker 3 does not answer",
        "UNKNOWN: Gloo all-reduce failed: Read error [192.0.2.7]:4000: Connection reset by peer",
        "UNKNOWN: Gloo AllGather failed: Connection closed by peer [192.0.2.7]:4000",
        "FAILED_PRECONDITION: NcclCommunicator aborted",
        "CANCELLED: NcclCommunicator cancelled",
        "INTERNAL: Failed to load CUBIN: CUDA_ERROR_NVLINK_UNCORRECTABLE",
        "INTERNAL: Core halted unexpectedly, observed errors are: [Power]",
        "INTERNAL: Megascale detects a hang that is likely caused by bad TPU chips on the following hosts",
        "UNAVAILABLE: Task 2 heartbeat timeout. The remote task has failed, got preempted, or crashed",
        "INTERNAL: Coordination service has stopped. DisconnectTask() failed for task=1",
        "INTERNAL: Barrier failed from a task error. Barrier Id: save_gs://bucket/run/7",
        "INTERNAL: Failed to allocate 4 bytes: CUDA_ERROR_ECC_UNCORRECTABLE",
        "INTERNAL: slice is down",
        "UNKNOWN: XLA FFI call failed: Assertion failed: CUDA Error: uncorrectable ECC error encountered",
    ],
    "preempted": [
        "UNAVAILABLE: TPU worker 4 was preempted",
        "ABORTED: Socket closed: the host is going down for a maintenance event",
    ],
    "transient": [
        'UNAVAILABLE: Error reading "gs://bucket/7/manifest.ocdbt": Connection reset by peer',
        'UNAVAILABLE: Error reading "gs://bucket/7": DNS resolution failed',
        'ABORTED: Error writing "s3://bucket/7": All 32 retry attempts failed',
        "RESOURCE_EXHAUSTED: HTTP response code: 429 with body: the quota of writes per minute is used up",
    ],
    "out_of_memory": [
        "RESOURCE_EXHAUSTED: anything",
        "Resource exhausted: anything",
        "INTERNAL: CUBLAS_STATUS_ALLOC_FAILED",
        "INTERNAL: Barrier failed from a task error: Out of memory allocating 9 bytes.",
    ],
    "fatal": [
        "INVALID_ARGUMENT: anything",
        "Unimplemented: anything",
        "INTERNAL: Error dispatching computation: INVALID_ARGUMENT: anything",
        "INVALID_ARGUMENT: Bad rank for clique devices=[0,1]; incarnations=[]",
        "UNAVAILABLE: ptxas is missing on this worker",
        "UNAVAILABLE: TPU initialization failed: open(/dev/vfio/0): Device or resource busy",
        "INTERNAL: Failed to synchronize: CUDA_ERROR_ILLEGAL_ADDRESS",
        "UNKNOWN: XLA FFI call failed: gemm.cpp:12 in function Gemm: Assertion failed: bucket_size > 0",
        "INTERNAL: scan.cc:40: Assertion `rows > 0' failed.",
        "INTERNAL: NCCL operation ncclSend() failed: invalid usage. Last warning 'Connection reset by peer'",
        "UNAVAILABLE: Connection to IFRT proxy server was terminated: Received message larger than max",
        "INTERNAL: Megascale detects a hang that is likely caused by inconsistent TPU programs",
        "FAILED_PRECONDITION: Buffer has been deleted or donated",
        "RESOURCE_EXHAUSTED: /cache/entry: No space left on device",
        "RESOURCE_EXHAUSTED: /cache/entry: Disk quota exceeded",
        'RESOURCE_EXHAUSTED: Error writing "gs://bucket/7": Quota exceeded',
        'NOT_FOUND: Error opening "zarr" driver',
        "UNAVAILABLE: CURL error Problem with the SSL CA cert",
        "INTERNAL: CpuCallback error: KeyError: 'Socket closed'\n\nAt:\n  train.py(3): step",
        "INTERNAL: CpuCallback error: (no traceback)",
    ],
    "unknown": [
        "",
        "INTERNAL: something unheard of",
        "UNAVAILABLE: something unheard of",
        "NOT_FOUND: something unheard of",
        "ABORTED: something unheard of",
        "DEADLINE_EXCEEDED: Barrier timed out. Id: sync",
        "DEADLINE_EXCEEDED: no progress; annotation: XlaModule:#hlo_module=jit_step#",
        "INTERNAL: Failed to synchronize: CUDA_ERROR_ILLEGAL_INSTRUCTION",
        "INTERNAL: Failed to launch CUDA kernel fusion_3: an illegal instruction was encountered",
        "UNKNOWN: XLA FFI call failed: something unheard of",
        "INTERNAL: Megascale detects a hang but cannot determine the root cause. Inspect the HLO.",
        'DATA_LOSS: Error reading local file "/checkpoints/7/d/0"',
        "DATA_LOSS: corrupted record at 12",
    ],
}


@pytest.mark.parametrize(("kind", "message"), [(k, m) for k, messages in MESSAGES.items() for m in messages])
def test_a_runtime_error_is_classified_by_its_message(kind, message):
    verdict = classify(JaxRuntimeError(message))
    assert verdict.kind == kind
    assert classify_text(message) == verdict


START_UP_ABORT = (
    "Terminating process because the JAX distributed service detected fatal errors. This most likely indicates that "
    "another task died. absl::Status: {}\n\nRPC: /xla.coordination.CoordinationService/RegisterTask"
)


@pytest.mark.parametrize(
    "message",
    [
        START_UP_ABORT.format("DEADLINE_EXCEEDED: Deadline Exceeded"),
        START_UP_ABORT.format("UNAVAILABLE: failed to connect to all addresses"),
        "UNKNOWN: Gloo context initialization failed: connect [192.0.2.7]:4000: Connection refused",
        "INTERNAL: NCCL operation ncclCommInitRankConfig() failed: remote process exited or there was a network error."
        " Last NCCL warning 'socketStartConnect: Connect to 192.0.2.7<4000> failed : No route to host'",
        "Unable to initialize backend 'tpu': UNAVAILABLE: Failed to connect to worker-1:8471",
        "DEADLINE_EXCEEDED: Failed to connect to [::]:8353",
        "UNAVAILABLE: DNS resolution failed for worker-0",
    ],
)
def test_a_first_connection_that_never_came_is_not_called_a_loss(message):
    assert classify_text(message) == Classification(ErrorKind.UNKNOWN, "never-connected")


def test_a_task_that_registers_again_after_a_restart_is_a_loss():
    assert classify_text(START_UP_ABORT.format("ABORTED: task 1 has a different incarnation")).rule == "lost-task"


ERRORS = {
    "slice_down": [
        RuntimeError("DATA_LOSS: slice 1 lost"),
        RuntimeError("Unavailable: Socket closed"),
        RuntimeError("[gloo/transport/tcp/pair.cc:598] Connection closed by peer"),
        ValueError("UNKNOWN: Gloo all-reduce failed: Connection reset by peer"),
        named("XlaRuntimeError", "Socket closed"),
        named("ProcessFailureError"),
    ],
    "transient": [
        ConnectionResetError(),
        TimeoutError(),
        OSError(errno.EIO, "disk"),
        OSError(errno.ESTALE, "mount"),
        OSError(errno.EAGAIN, "later"),
        named("ConnectionResetError"),
        named("ServiceUnavailable", "503"),
        named("HTTPError", "502 Server Error", OSError),
        named("ClientError", "An error occurred (SlowDown) when calling the PutObject operation"),
        named("RpcError", "status = StatusCode.UNAVAILABLE"),
    ],
    "out_of_memory": [
        MemoryError(),
        OSError(errno.ENOMEM, "fork"),
        ValueError("RESOURCE_EXHAUSTED: no room"),
    ],
    "fatal": [
        KeyError("DATA_LOSS: x"),
        AssertionError("UNAVAILABLE: Socket closed"),
        TypeError("out of memory"),
        NotImplementedError("UNAVAILABLE: worker"),
        ValueError("the connection reset logic is wrong"),
        ValueError("preempted"),
        ValueError("Unavailable: no such slice"),
        RuntimeError("the heartbeat option is wrong"),
        named("Diverged", "the loss is NaN"),
        OSError(errno.ENOSPC, "full"),
        OSError(errno.EDQUOT, "full"),
        OSError(errno.EINVAL, "bad"),
        FileNotFoundError("timed out"),
        PermissionError(),
        named("HTTPError", "404 Client Error", OSError),
        named("SSLError", "certificate verify failed", ConnectionError),
        KeyboardInterrupt(),
        SystemExit("DATA_LOSS: x"),
    ],
}


@pytest.mark.parametrize(
    ("kind", "error"), [(kind, error) for kind, errors in ERRORS.items() for error in errors], ids=repr
)
def test_other_errors_are_classified_by_class_and_by_who_wrote_the_message(kind, error):
    assert classify(error).kind == kind


def test_the_verdict_names_its_rule():
    assert classify(loss()) == Classification(ErrorKind.SLICE_DOWN, "data-loss")
    assert classify(KeyError()) == Classification(ErrorKind.FATAL, "python-error")


@pytest.mark.parametrize(
    ("type_name", "message", "kind"),
    [
        ("BrokenPipeError", "", "transient"),
        ("OSError", f"[Errno {errno.EIO}] disk", "transient"),
        ("jaxlib.xla_extension.XlaRuntimeError", "Socket closed", "slice_down"),
        ("KeyError", "DATA_LOSS: x", "fatal"),
        ("print", "x", "fatal"),
    ],
)
def test_text_is_read_as_the_named_class(type_name, message, kind):
    assert classify_text(message, type_name).kind == kind


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (caused(Exception("save"), caused(ValueError("leaf"), loss())), "slice_down"),
        (caused(JaxRuntimeError("INTERNAL: x"), loss()), "slice_down"),
        (caused(TimeoutError(), loss()), "slice_down"),
        (caused(loss(), KeyError()), "slice_down"),
        (caused(loss(), MemoryError()), "out_of_memory"),
        (caused(RuntimeError("save"), KeyError()), "fatal"),
        (ExceptionGroup("", [TimeoutError(), ExceptionGroup("", [loss()])]), "slice_down"),
        (ExceptionGroup("", [loss(), KeyError()]), "fatal"),
        (BaseExceptionGroup("", [loss(), KeyboardInterrupt()]), "fatal"),
        (while_handling(RuntimeError("step failed"), loss()), "slice_down"),
        (while_handling(Exception("step failed"), loss()), "slice_down"),
        (while_handling(NameError("loger"), loss()), "fatal"),
        (while_handling(ValueError("bad"), loss()), "fatal"),
        (while_handling(RuntimeError("DATA_LOSS: x"), FileNotFoundError()), "slice_down"),
        (caused(while_handling(RuntimeError("from None"), loss()), None), "fatal"),
    ],
)
def test_a_chain_of_errors_is_classified_as_a_whole(error, kind):
    assert classify(error).kind == kind


def test_a_chain_of_causes_that_loops_is_read_once():
    first = RuntimeError("wrapper")
    assert classify(caused(first, caused(loss(), first))).kind == "slice_down"


@pytest.mark.parametrize(("wrappers", "kind"), [(MAX_ERRORS - 1, "slice_down"), (20_000, "fatal")])
def test_a_long_chain_is_read_up_to_the_limit(wrappers, kind):
    error = loss()
    for _ in range(wrappers):
        error = caused(RuntimeError("wrapper"), error)
    assert classify(error).kind == kind


def test_an_error_that_ends_the_run_is_never_retried():
    gave_up = named("GaveUp", "DATA_LOSS: x", type("ElasticRuntimeError", (RuntimeError,), {}))
    retry_all = ErrorRule("all", ErrorKind.TRANSIENT, patterns=("*",))
    for error in (caused(gave_up, loss()), caused(RuntimeError(), gave_up), KeyboardInterrupt()):
        assert classify(error, [retry_all]) == Classification(ErrorKind.FATAL, "ending")


def test_an_unprintable_error_is_judged_by_its_class():
    class Unprintable(TimeoutError):
        def __str__(self):
            raise ValueError

    assert classify(Unprintable()).kind == "transient"


@pytest.mark.parametrize("filler", ["x", "\n", "INTERNAL: ", "nccl é ", "CpuCallback error: RuntimeError: "])
def test_a_huge_message_is_read_at_both_ends_and_not_in_between(filler):
    padding = filler * (1_000_000 // len(filler))
    error = JaxRuntimeError(f"INTERNAL: {padding} out of memory {padding} DATA_LOSS: x")
    assert classify(error).kind == "slice_down"


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        (RuntimeError("DATA_LOSS: slice 1 lost"), "slice_down"),
        (JaxRuntimeError("UNAVAILABLE: Socket closed\nand a second line"), "slice_down"),
        (JaxRuntimeError("INTERNAL: something unheard of"), "unknown"),
        (ConnectionResetError(), "transient"),
        (MemoryError(), "out_of_memory"),
        (KeyError("DATA_LOSS: x"), "fatal"),
        (ValueError("preempted"), "fatal"),
    ],
    ids=repr,
)
def test_a_real_callback_is_judged_by_its_own_exception(raised, kind):
    def fail(_):
        raise raised

    with pytest.raises((JaxRuntimeError, ValueError), match="CpuCallback error") as caught:
        jax.block_until_ready(jax.jit(lambda x: jax.pure_callback(fail, x, x))(1.0) + 1)
    assert classify(caught.value).kind == kind


def test_a_failed_checkify_check_is_fatal():
    failure, _ = checkify.checkify(lambda: checkify.check(False, "too big"))()
    with pytest.raises(ValueError, match="too big") as caught:
        failure.throw()
    assert classify(caught.value).kind == "fatal"


def test_user_rules_come_first_in_order_over_the_whole_chain():
    loader = ErrorRule("loader", ErrorKind.TRANSIENT, types=("LoaderError",), patterns=("shard * not ready",))
    strict = ErrorRule("strict", ErrorKind.FATAL, statuses=("DATA_LOSS",))
    error = caused(loss(), named("LoaderError", "Shard 7 is NOT ready"))
    assert classify(error, [loader, strict]) == Classification(ErrorKind.TRANSIENT, "loader")
    assert classify(error, [strict, loader]).rule == "strict"
    assert classify(loss(), [loader]).rule == "data-loss"


def test_user_rules_see_modules_nested_statuses_and_callbacks():
    rules = [
        ErrorRule("json", ErrorKind.TRANSIENT, types=("json.decoder.JSONDecodeError",)),
        ErrorRule("nested", ErrorKind.TRANSIENT, statuses=("NOT_FOUND",)),
        ErrorRule("lookup", ErrorKind.TRANSIENT, types=("LookupError",)),
    ]
    assert classify(json.JSONDecodeError("", "", 0), rules).rule == "json"
    assert classify_text("INTERNAL: Not found: x", rules=rules).rule == "nested"
    assert classify_text("INTERNAL: CpuCallback error: KeyError: 1", rules=rules).rule == "lookup"


def test_the_manual_lists_every_family_in_order():
    listed = re.findall(r"^\| `([a-z-]+)` \| `([a-z_]+)` \|", MANUAL.read_text(), re.MULTILINE)
    assert listed == [(rule.name, rule.kind) for rule in TABLES]


@pytest.mark.skipif(not SAMPLE.exists(), reason="the sample of real errors is not beside this checkout")
def test_losses_and_bugs_are_told_apart_in_the_sample_of_real_errors():
    rows = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    verdicts = [(row["label"], classify(named(row["type"], row["message"])).kind) for row in rows]
    losses = [kind for label, kind in verdicts if label == "slice_down"]
    bugs = [kind for label, kind in verdicts if label in ("fatal", "out_of_memory")]
    assert losses.count("slice_down") >= 0.9 * len(losses) > 0
    assert not {"slice_down", "transient", "preempted"} & set(bugs)
    assert bugs.count("fatal") + bugs.count("out_of_memory") >= 0.8 * len(bugs) > 0
    assert [kind for _, kind in verdicts] == [classify_text(r["message"], r["type"]).kind for r in rows]
