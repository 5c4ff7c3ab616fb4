"""The built-in rules for classifying errors. Within a table, the first match decides.

The phrases are those of XLA, libtpu, Pathways, NCCL, Gloo, CUDA, gRPC and TensorStore. They match as a
policy's `contains` does: in any case, with `*` for any text.
"""

import errno

from elastic_fsm.policy.error_rules import ErrorRule
from elastic_fsm.policy.vocabulary import ErrorKind


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _phrases(text: str) -> tuple[str, ...]:
    """Splits the text into phrases, at each `|` and each line end."""
    return tuple(filter(None, map(str.strip, text.replace("\n", "|").split("|"))))


def _family(name: str, kind: ErrorKind, text: str = "", *, types: str = "", statuses: str = "") -> ErrorRule:
    return ErrorRule(name, kind, _words(types), _words(statuses), _phrases(text))


def _errnos(names: str) -> str:
    """The phrases by which an `OSError` reports these error numbers."""
    return "|".join(f"[Errno {getattr(errno, name)}]" for name in names.split())


STATUSES = _words("""
    ABORTED ALREADY_EXISTS CANCELLED DATA_LOSS DEADLINE_EXCEEDED FAILED_PRECONDITION INTERNAL
    INVALID_ARGUMENT NOT_FOUND OUT_OF_RANGE PERMISSION_DENIED RESOURCE_EXHAUSTED UNAUTHENTICATED
    UNAVAILABLE UNIMPLEMENTED UNKNOWN
""")
_NEVER_RETRIED = "ALREADY_EXISTS INVALID_ARGUMENT OUT_OF_RANGE PERMISSION_DENIED UNAUTHENTICATED UNIMPLEMENTED"

# The rules read a message only if a runtime or an I/O library wrote it, which these classes and marks show.
# Any other message is the user's own, and may contain words such as "preempted" by chance.

RUNTIME_TYPES = _words("JaxRuntimeError XlaRuntimeError")
STORAGE_TYPES = _words("OSError ClientError GoogleAPIError HTTPError HttpError OpError RpcError")
BUG_TYPES = _words("""
    ArithmeticError AssertionError AttributeError ImportError LookupError NameError NotImplementedError
    RecursionError SyntaxError TypeError
""")
WRAPPER_TYPES = _words("Exception RuntimeError")

NATIVE_MARKS = _phrases("""
    gloo/transport | nccl operation | nccl error | cuda_error_ | cuda error: | cuda out of memory
    megascale detects | tpu session | slice_failure_ | coordination service | ifrt proxy
    unable to initialize backend | curl error | [source locations= | error contacting storage
""")
STORAGE_MARKS = _phrases("""
    gs:// | s3:// | file:// | gcs | storage | bucket | object store | tensorstore | kvstore | ocdbt | zarr
    curl error | libcurl | curl_code | http response | http request | http_response_code | os_error_code
    local file | error reading " | error writing " | error opening " | [source locations=
""")

# A run that has decided to end is never retried, whatever loss its message quotes.
ENDING = _family("ending", ErrorKind.FATAL, types="ElasticRuntimeError KeyboardInterrupt SystemExit")

# Tried first, on every error.
BY_CLASS = (
    _family("memory-error", ErrorKind.OUT_OF_MEMORY, types="MemoryError OutOfMemoryError"),
    _family("dead-process", ErrorKind.SLICE_DOWN, types="ProcessFailureError NodeDiedError"),
    _family(
        "bad-path",
        ErrorKind.FATAL,
        types="FileExistsError FileNotFoundError IsADirectoryError NotADirectoryError PermissionError",
    ),
    # HTTP clients raise this as a connection error, yet no retry can cure it.
    _family("bad-certificate", ErrorKind.FATAL, "certificate verify failed", types="OSError HTTPError"),
    _family(
        "connection-error",
        ErrorKind.TRANSIENT,
        types="""
        ConnectionError TimeoutError BlockingIOError InterruptedError IncompleteRead SSLEOFError
        ChunkedEncodingError ConnectTimeout ReadTimeout ConnectTimeoutError ReadTimeoutError MaxRetryError
        NewConnectionError ProtocolError ClientConnectionError ClientPayloadError ServerDisconnectedError
        ConnectionClosedError EndpointConnectionError IncompleteReadError ResponseStreamingError
        TimeoutException TransportError
        """,
    ),
    _family(
        "busy-service",
        ErrorKind.TRANSIENT,
        types="""
        TooManyRequests InternalServerError BadGateway ServiceUnavailable GatewayTimeout DeadlineExceeded
        """,
    ),
    _family(
        "passing-errno",
        ErrorKind.TRANSIENT,
        _errnos("EAGAIN EBUSY EINTR EIO ESTALE ETIMEDOUT ENOTCONN EHOSTUNREACH ENETDOWN ENETUNREACH"),
        types="OSError",
    ),
)

# Phrases that name the cause, whatever status or wrapper is around them.
BY_CAUSE = (
    # First, because a broken GPU fails whichever call comes next, an allocation too.
    _family(
        "gpu-hardware",
        ErrorKind.SLICE_DOWN,
        """
        uncorrectable | ecc error | double bit | nvlink error | fallen off the bus | gpu is lost | gpu_is_lost
        nvrm: xid | xid error | cuda_error_contained | gpu requires reset | device_lost | device lost
        device was lost | device loss | lost device
        """,
    ),
    # Before the other losses: a peer's bug reaches this process inside the report of that peer's loss.
    _family(
        "full-disk",
        ErrorKind.FATAL,
        f"""
        no space left | disk quota | storage quota | disk is full | disk full | not enough space on the disk
        read-only file system | file too large | too many open files
        {_errnos("ENOSPC EDQUOT EROFS EFBIG EMFILE")}
        """,
    ),
    _family(
        "out-of-memory",
        ErrorKind.OUT_OF_MEMORY,
        f"""
        out of memory | out_of_memory | outofmemory | out-of-memory | oom when | oom-kill | oomkilled
        failed to allocate | cannot allocate memory | could not allocate | unable to allocate
        error allocating | allocation fail | allocationfailure | _alloc_failed | bad_alloc | cuda calloc
        attempting to allocate | attempting to reserve | insufficient memory | not enough memory
        hbm capacity | exceeds available hbm | hbmoom | vmemoom | scoped vmem limit | would exceed memory
        {_errnos("ENOMEM")}
        """,
    ),
    _family(
        "bad-kernel",
        ErrorKind.FATAL,
        """
        illegal_address | illegal memory access | ffi call failed*assert
        misaligned_address | misaligned address | cuda_error_assert | device-side assert
        scheckne | scheckeq | schecklt | scheckge | scheckbetween | boundscheck | nonzero value upon exit
        launch_out_of_resources | observed errors are: [user]
        """,
    ),
    _family(
        "bad-collective",
        ErrorKind.FATAL,
        """
        nccl*failed: invalid usage | nccl*failed: invalid argument | ncclinvalid | duplicate gpu detected
        op.preamble.length | message truncated | message larger than max | shows up in the launch group
        caused by inconsistent | caused by running different modules | fingerprint mismatch
        conflicting tasks specified | non-participating task | unexpected task registered
        """,
    ),
    _family(
        "version-skew",
        ErrorKind.FATAL,
        """
        protocol version | version mismatch | unsupported version | incompatible version | driver_mismatch
        driver version is insufficient | insufficient_driver | mismatched pjrt plugin | api version
        """,
    ),
    _family(
        "tpu-hardware",
        ErrorKind.SLICE_DOWN,
        """
        observed errors are: [hardware | observed errors are: [network | observed errors are: [power
        caused by bad tpu | caused by a bad tpu | caused by bad sc | bad sparse | caused by a networking issue
        slice_failure_ | slice failure | tpu session error | session is failing | start_session failed
        chip driver error | missed*health check | ici link | ici fail | ici error | ici fatal | parity error
        is unplaced | placementdataloss
        """,
    ),
    # Before `lost-task`: JAX words a failure to reach the coordinator at start-up as the death of another task.
    _family(
        "never-connected",
        ErrorKind.UNKNOWN,
        """
        deadline_exceeded*/registertask | failed to connect*/registertask | gloo context initialization failed
        connectfullmesh failed | ncclcomminit*socketstartconnect | ncclcomminit*socketpollconnect
        initialize backend*failed to connect | initialization failed*failed to connect
        """,
    ),
    # Before `preemption`: these messages offer a preemption as one guess among several.
    _family(
        "lost-task",
        ErrorKind.SLICE_DOWN,
        """
        sending heartbeat | heartbeat timeout | heartbeat timed out | heartbeat request | heartbeat fail
        missed heartbeat | heartbeat missed | incarnation id | different incarnation | newer incarnation
        wrong service incarnation | tasks are unhealthy | tasks is unhealthy | have crashed | has crashed
        another task died | task has restarted | likely restarted | probably restarted | might have restarted
        restart in the task | already in error | already-in-error | set to error | task has disconnected
        has disconnected polling | already disconnected | from a task error | has disconnected from
        may have been preempted | might have been preempted | may be due to a preemption
        got preempted, or | preempted/died
        """,
    ),
    _family(
        "lost-coordinator",
        ErrorKind.SLICE_DOWN,
        """
        service has stopped | service is shutting down | service has shut down | service has been shut down
        failed to send rpc to coordination | agent is in error | currently in error | pollforerror
        polled an error | detected fatal errors | error reported from /job | leader*has restarted
        """,
    ),
)

# After BY_CAUSE, for an I/O error or a message with one of the STORAGE_MARKS.
STORAGE = (
    _family(
        "storage-setup",
        ErrorKind.FATAL,
        """
        ssl ca cert | peer certificate | certificate verify | resolve host: metadata | credentials
        permission denied | access denied | accessdenied | does not have storage. | nosuchbucket | nosuchkey
        """,
    ),
    _family(
        "storage-throttled",
        ErrorKind.TRANSIENT,
        """
        rate limit | ratelimit | request rate | too many requests | slowdown | slow down | throttl
        per minute | per second | bandwidth | code: 429 | code 429 | code='429'
        """,
    ),
    _family("storage-quota", ErrorKind.FATAL, "quota"),
    _family("storage-request", ErrorKind.FATAL, statuses=f"{_NEVER_RETRIED} NOT_FOUND"),
    _family(
        "storage-outage",
        ErrorKind.TRANSIENT,
        """
        connection reset | connection refused | connection closed | connection aborted | broken pipe
        timed out | timeout was reached | requesttimeout | try again | temporar | unreachable | curl error
        input/output error | stale file handle | endpoint is not connected | streaming error
        server error | service unavailable | serviceunavailable | internalerror | backend error | bad gateway
        gateway time | response code: 50 | response code 50 | response_code='50 | when resuming upload
        """,
    ),
    _family("storage-unavailable", ErrorKind.TRANSIENT, statuses="ABORTED DEADLINE_EXCEEDED UNAVAILABLE"),
    # A flaky mount gives the same message as a file that is really damaged.
    _family("storage-damage", ErrorKind.UNKNOWN, "corrupt | checksum | truncated"),
    _family("storage-mismatch", ErrorKind.FATAL, statuses="FAILED_PRECONDITION"),
)

# After BY_CAUSE, for any other error from a runtime.
RUNTIME = (
    _family(
        "preemption",
        ErrorKind.PREEMPTED,
        """
        preempted | due to preemption | due to a preemption | received preemption | preemption notice received
        maintenance event | host maintenance | for maintenance | due to maintenance | undergoing maintenance
        spot instance interruption | spot interruption | pod was evicted | instance was reclaimed
        """,
    ),
    # A wrong address, or a host that was never launched, gives the same message as a loss. Storage clients use
    # these phrases too, so they cannot join the rest of this family in BY_CAUSE.
    _family(
        "never-connected",
        ErrorKind.UNKNOWN,
        """
        unable to establish connection | dns resolution failed | cluster registration failed
        deadline_exceeded: failed to connect to
        """,
    ),
    _family(
        "lost-collective",
        ErrorKind.SLICE_DOWN,
        """
        remote process exited | ncclremoteerror | async nccl error | got completion from peer
        got completion with error | communicator aborted | communicator cancelled | communicator was aborted
        aborting communicator: | clique*aborted | clique*is stale | mpi_err_proc_failed
        """,
    ),
    _family(
        "lost-connection",
        ErrorKind.SLICE_DOWN,
        """
        connection reset | closed by peer | closed by remote | connection closed | socket closed
        socket unexpectedly closed | broken pipe | connection refused | connection abort | connection lost
        lost connection | no route to host | unreachable host | is unreachable | failed to connect to
        goaway | rst_stream | stream removed | transport closed | transport is closing | keepalive
        ping timeout | proxy server was terminated | proxy server disconnected | proxy server failed
        """,
    ),
    _family(
        "damaged-data",
        ErrorKind.UNKNOWN,
        """
        corrupt | checksum | truncated | parse | parsing | deserializ | decod | decompress
        checkpoint file | sstable
        """,
        statuses="DATA_LOSS",
    ),
    _family("data-loss", ErrorKind.SLICE_DOWN, statuses="DATA_LOSS"),
    _family("resource-exhausted", ErrorKind.OUT_OF_MEMORY, statuses="RESOURCE_EXHAUSTED"),
    # These messages mention compilers and kernels as possible causes, so they come before the broad families below.
    # An illegal instruction can be a bad kernel, but failing GPUs also raise it, on random ranks.
    _family(
        "unexplained-fault",
        ErrorKind.UNKNOWN,
        """
        program or fatal error | continuator has halted | no error message available | megascale detects
        megascale hang | halted with an unrecoverable error | unhandled cuda error | unhandled system error
        cuda_error_launch_failed | cuda_error_unknown | already in an error state | cusolver internal error
        illegal_instruction | illegal instruction
        """,
    ),
    _family(
        "slow-peer",
        ErrorKind.UNKNOWN,
        "timed out | read timeout | write timeout | termination timeout | shutdown barrier",
    ),
    _family("deadline", ErrorKind.UNKNOWN, statuses="DEADLINE_EXCEEDED"),
    _family(
        "compiler",
        ErrorKind.FATAL,
        """
        compil | ptx | cubin | nvlink | nvjitlink | libdevice | llvm | mlir | hlo | mosaic | pallas | triton
        shardy | sdy. | spmd | partitioner | autotun | ret_check | check failed | check-failure | verif
        legaliz | lowering | fusion | emitter | materialize symbols | symbols not found | : error: | serializ
        """,
    ),
    _family(
        "installation",
        ErrorKind.FATAL,
        """
        cudnn | dnn library | cublas | blas support | cusolver | cusparse | cufft | miopen | rocblas
        libtpu | dlopen | shared object | undefined symbol | unable to load | failed to load | could not load
        corresponding function | no kernel image | no_binary_for_gpu | compute capability | no_device
        no visible | no supported devices | no tpu devices | already in use | in use by | resource busy
        couldn't open device | operation not permitted | permission denied | unable to find address
        ffi handler | ffi target | custom call target | no registered | not registered | already registered
        not linked | not built with | not installed | unknown backend | unknown flag | environment variable
        nccl developers | mpi:
        """,
    ),
    _family(
        "lost-peer",
        ErrorKind.SLICE_DOWN,
        "connect | socket | peer | worker | task | slice | remote | network | lost | is down | unhealthy",
        statuses="ABORTED UNAVAILABLE",
    ),
    _family(
        "lost-slice",
        ErrorKind.SLICE_DOWN,
        """
        slice down | slice is down | slice lost | slice was lost | lost slice | worker died | peer died
        worker restarted | hardware error | hardware failure | hardware fault
        """,
    ),
    _family(
        "misuse",
        ErrorKind.FATAL,
        """
        unsupported | not supported | only support | not support | not implemented | unimplemented | invalid
        mismatch | incompatible | must be | must have | must not | expected: | expected*got | out of bounds
        out-of-bounds | shape | layout | sharding | dimension | operand | dtype | element type | donat
        been deleted | custom call | customcall | kernel | gpu graph | cuda graph | cuda_error_not_
        stream capture | `check` failed | nan generated | division by zero | addressable
        assertion fail | assertion `*' failed
        """,
    ),
    _family("bad-request", ErrorKind.FATAL, statuses=_NEVER_RETRIED),
)
