"""Serves a live run's report to Prometheus. Each scrape reads only what the journal has gained."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elastic_fsm.policy.vocabulary import State
from elastic_fsm.report.run import RecordedRun
from elastic_fsm.report.verdicts import Remedy
from elastic_fsm.runtime.errors import ElasticRuntimeError


@contextlib.contextmanager
def serve_metrics(run_dir: Path | None, address: int | str | None) -> Iterator[None]:
    """Serves the metrics inside the block. `address` is a port on loopback, `HOST:PORT`, or None for no server."""
    if address is None:
        yield
        return
    if run_dir is None:
        raise ElasticRuntimeError("metrics are read from the journal, so they need a run_dir")
    host, _, port = str(address).rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ElasticRuntimeError(f"metrics are served on a port, or on HOST:PORT, not on {address!r}")
    try:
        import prometheus_client
    except ImportError:
        raise ElasticRuntimeError("metrics need prometheus-client; install this package's `metrics` extra") from None
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Collector(run_dir))
    try:
        server, _ = prometheus_client.start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)
    except OSError as error:
        raise ElasticRuntimeError(f"cannot serve metrics on {address}: {error.strerror}") from None
    with server:
        try:
            yield
        finally:
            server.shutdown()


class _Collector:
    """A prometheus_client collector. Scrapes may come from several threads, and share one `RecordedRun`."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._run: RecordedRun | None = None
        self._lock = threading.Lock()

    def collect(self) -> list[Any]:
        with self._lock:
            try:
                self._run = self._run or RecordedRun(self._run_dir)
            except ElasticRuntimeError:  # the run has not written its first line yet
                return []
            return list(_metric_families(self._run))


def _metric_families(run: RecordedRun) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    result = run.catch_up()
    last = run.breakdown.last
    incidents = run.incidents
    recovery = next((item.recovery for item in reversed(incidents) if item.recovery is not None), 0.0)
    gauges = {
        "goodput_ratio": ("The share of all slice time that went on kept work", result.goodput),
        "slices": ("The job's slices", result.slices),
        "active_slices": ("The slices of the attempt under way", len(last.slices)),
        "committed_step": ("The furthest step that a save has held", last.budget.best_step),
        "stored_step": ("The step of the newest checkpoint", last.budget.stored_step),
        "retries_in_a_row": ("Retries since the last committed progress", last.budget.retries),
        "last_recovery_seconds": ("From the last incident to the next finished step", recovery),
    }
    for name, (meaning, amount) in gauges.items():
        yield GaugeMetricFamily(f"elastic_fsm_{name}", meaning, amount)
    verdicts = run.verdict_log.verdicts
    counters = {
        "attempts": result.attempts,
        "retries": result.retries,
        "incidents": len(incidents),
        "rollbacks": sum(verdict.is_rollback for verdict in verdicts),
        "trials": sum(verdict.decision is Remedy.TRIAL for verdict in verdicts),
        "skipped_steps": run.verdict_log.steps_skipped,
        "evictions": len(run.breakdown.slow_hosts.evictions),
    }
    for name, amount in counters.items():
        yield CounterMetricFamily(f"elastic_fsm_{name}", f"All {name.replace('_', ' ')} in this run directory", amount)
    states = GaugeMetricFamily("elastic_fsm_state", "1 for the state that the machine is in", labels=["state"])
    for state in State:
        states.add_metric([state], state is last.state)
    parts = GaugeMetricFamily("elastic_fsm_time_ratio", "Where all slice time went; sums to 1", labels=["part"])
    for part, share in result.shares.items():
        parts.add_metric([part], share)
    yield from (states, parts)
