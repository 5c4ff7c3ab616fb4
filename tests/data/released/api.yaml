# The public interface at commit 3b691c6, printed by tests/public_api.py. Do not edit: released callers rely on it.
signatures:
  elastic_fsm.Listener.on_commit: (self, step)
  elastic_fsm.Listener.on_log: (self, step, attempt, values)
  elastic_fsm.Listener.on_rollback: (self, step)
  elastic_fsm.Listener.on_transition: (self, transition)
  elastic_fsm.Manager: (devices=None, *, slices=None, probe=None, deep_clean=False)
  elastic_fsm.Policy.bounds: (self, total)
  elastic_fsm.Policy.cite: (self, name)
  elastic_fsm.Policy.sizes: (self, total)
  elastic_fsm.PolicyError: (findings)
  elastic_fsm.Result: (state, step)
  elastic_fsm.Transition: (time, event, source, to, step, outcome, message)
  elastic_fsm.classify: (error, policy=None)
  elastic_fsm.load_policy: (source)
  elastic_fsm.run_with_policy: (step_fn, policy, *, init_fn=None, num_steps=None, run_dir=None, checkpoint_dir=None, data=None, slices=None, probe=None, mesh=None, shardings=None, on_attempt=None, listeners=(), metrics=None)
  elastic_fsm.start_healer: (policy='heal_cells', *, cells_url=None, list_cells=None, suspend=None, resume=None, dry_run=False, state_file=None)
  elastic_fsm.testing.Hang: (step)
  elastic_fsm.testing.Loss: (step, slice=0, down_for='100ms')
  elastic_fsm.testing.Notice: (step, slice=0, down_for='100ms')
  elastic_fsm.testing.Sigterm: (step)
  elastic_fsm.testing.assert_recovers: (step_fn, policy, faults, *, tolerance=0.0, **options)
  elastic_fsm.testing.run_with_faults: (step_fn, policy, faults, **options)
  elastic_fsm.compat.manager.ElasticRetryLimit: (max_attempts)
  elastic_fsm.compat.manager.Manager: (devices=None, *, slices=None, probe=None, deep_clean=False)
  elastic_fsm.compat.elastic.DefaultSliceHealthChecker: (slice_to_devices)
  elastic_fsm.compat.elastic.DefaultSliceHealthChecker.dispatch: (self)
  elastic_fsm.compat.elastic.DefaultSliceHealthChecker.validate: (self)
  elastic_fsm.compat.elastic.SliceHealthChecker: (slice_to_devices)
  elastic_fsm.compat.elastic.SliceHealthChecker.dispatch: (self)
  elastic_fsm.compat.elastic.SliceHealthChecker.validate: (self)
  elastic_fsm.compat.elastic.get_active_slice_indices: (slice_to_devices=None, checker=None)
  elastic_fsm.compat.elastic.get_slice_to_devices: (devices)
  elastic_fsm.compat.elastic.is_error_due_to_slice_down: (error, log_traceback=True)
  elastic_fsm.compat.elastic.wait_for_slices: (slice_count=None, poll_interval=10, timeout=None, slice_to_devices=None, checker=None)
  ctx.allow: (duration)
  ctx.finish: ()
  ctx.log: (**values)
  ctx.scale: (value)
  start_healer().stop: ()
  start_healer().__enter__: ()
  start_healer().__exit__: (*error)
  Manager().close: ()
  Manager().elastic_retry: (max_retries=None, minimum_slice_count=None, poll_interval=10, timeout=None, pre_callback=None, on_elastic_event_callback=None, retry_policy=None)
  Manager().pause_resume: (max_retries, poll_interval=10, timeout=None, pre_callback=None, on_elastic_event_callback=None)
  Manager().replica_resize: (max_resizes, poll_interval=10, pre_callback=None, on_elastic_event_callback=None)
  Manager().report_progress: (step)
  Manager().scale_by_active_slices: (x)
  Manager().should_stop: ()
  Manager().start_monitoring: (poll_interval=10)
  Manager().with_policy: (policy, run_dir=None)
  ElasticRetryLimit().__call__: (attempt, error)
  DefaultSliceHealthChecker().dispatch: ()
  DefaultSliceHealthChecker().validate: ()
attributes:
  elastic_fsm: [Context, ElasticRuntimeError, ErrorKind, Listener, Manager, Policy, PolicyError, Preempted, Result, Transition,
    classify, load_policy, run_with_policy, start_healer]
  elastic_fsm.Listener: [on_commit, on_log, on_rollback, on_transition]
  elastic_fsm.Policy: [bounds, checkpoint, cite, cleanup, errors, exit_codes, file, healing, position, preemption, retries,
    settings, sizes, slices, snapshot, timeouts, transitions]
  elastic_fsm.Result: [state, step]
  elastic_fsm.Transition: [event, message, outcome, source, step, time, to]
  elastic_fsm.testing: [Hang, Loss, Notice, Sigterm, assert_recovers, run_with_faults]
  elastic_fsm.testing.Hang: [step]
  elastic_fsm.testing.Loss: [down_for, slice, step]
  elastic_fsm.testing.Notice: [down_for, slice, step]
  elastic_fsm.testing.Sigterm: [step]
  elastic_fsm.compat.manager: [ElasticRetryLimit, ElasticRuntimeError, Manager, RetryPolicy, ScaleUpSignalError]
  elastic_fsm.compat.elastic: [DefaultSliceHealthChecker, SliceHealthChecker, get_active_slice_indices, get_slice_to_devices,
    is_error_due_to_slice_down, wait_for_slices]
  elastic_fsm.compat.elastic.DefaultSliceHealthChecker: [dispatch, validate]
  elastic_fsm.compat.elastic.SliceHealthChecker: [dispatch, validate]
  ctx: [allow, attempt, data, devices, finish, log, mesh, scale, slices, step, total_slices]
  classify(): [kind, rule]
  start_healer(): [stop, __enter__, __exit__]
  PolicyError(): [findings]
  PolicyError().findings[0]: [is_error, message, position, proof, rule]
  PolicyError().findings[0].position: [column, file, line, source, source_lines, width]
  Manager(): [active_devices, active_slice_count, active_slice_indices, all_slice_indices, available_inactive_slices, close,
    default_device, elastic_retry, inactive_slice_indices, pause_resume, replica_resize, report_progress, scale_by_active_slices,
    should_stop, slice_to_devices, start_monitoring, total_slice_count, with_policy]
  ElasticRetryLimit(): [max_attempts, __call__]
  DefaultSliceHealthChecker(): [dispatch, results, slice_to_devices, validate]
  load_policy(): [slices, retries, timeouts, snapshot, checkpoint, preemption, cleanup, healing, exit_codes, errors, transitions,
    position, settings]
  load_policy().slices: [min, max, sizes, poll_interval, probe_timeout, lease, stable_for]
  load_policy().slices.min: [count, share]
  load_policy().slices.max: [count, share]
  load_policy().retries: [max, total, unexplained, backoff]
  load_policy().retries.backoff: [initial, factor, max, jitter, seed]
  load_policy().timeouts: [job, first_step, step, drain, save, wait, resume]
  load_policy().snapshot: [every]
  load_policy().snapshot.every: [seconds, steps]
  load_policy().checkpoint: [every, keep]
  load_policy().checkpoint.every: [seconds, steps]
  load_policy().preemption: [grace, signals]
  load_policy().cleanup: [clear_caches, delete_live_arrays]
  load_policy().healing: [resume_delay, cooldown, timeout, relapse_window, backoff, quarantine, parallel, hold]
  load_policy().healing.backoff: [initial, factor, max]
  load_policy().healing.quarantine: [after, duration]
  load_policy().healing.hold: [above, duration]
  load_policy().exit_codes: [preempted, restart]
base classes:
  elastic_fsm.ElasticRuntimeError: [RuntimeError, Exception, BaseException]
  elastic_fsm.ErrorKind: [str]
  elastic_fsm.PolicyError: [ValueError, Exception, BaseException]
  elastic_fsm.Preempted: [SystemExit, BaseException]
  elastic_fsm.compat.manager.ElasticRuntimeError: [RuntimeError, Exception, BaseException]
  elastic_fsm.compat.manager.ScaleUpSignalError: [Exception, BaseException]
  elastic_fsm.compat.elastic.DefaultSliceHealthChecker: [SliceHealthChecker]
values:
  elastic_fsm.ErrorKind: [SLICE_DOWN=slice_down, PREEMPTED=preempted, TRANSIENT=transient, OUT_OF_MEMORY=out_of_memory, FATAL=fatal,
    UNKNOWN=unknown]
commands:
  elastic-fsm:
    --version: {type: flag}
    -h: {type: flag}
    --help: {type: flag}
  elastic-fsm classify:
    --policy: {type: string, default: pause_resume}
    argument 1: {name: MESSAGE, type: string, repeatable: true}
  elastic-fsm demo:
    --policy: {type: string, default: pause_resume}
    --run-dir: {type: string}
  elastic-fsm export:
    -h: {type: flag}
    --help: {type: flag}
  elastic-fsm export slurm:
    --policy: {type: string, required: true}
    --slices: {type: int, required: true}
    --run-dir: {type: string, required: true}
    --checkpoint-dir: {type: string}
    --workers-per-slice: {type: int, default: 1}
    argument 1: {name: SCRIPT, type: string, required: true}
    argument 2: {name: ARGS, type: string, repeatable: true}
    --image: {type: string}
  elastic-fsm export jobset:
    --policy: {type: string, required: true}
    --slices: {type: int, required: true}
    --run-dir: {type: string, required: true}
    --checkpoint-dir: {type: string}
    --workers-per-slice: {type: int, default: 1}
    argument 1: {name: SCRIPT, type: string, required: true}
    argument 2: {name: ARGS, type: string, repeatable: true}
    --image: {type: string, required: true}
    --name: {type: string}
    --claim: {type: string}
  elastic-fsm generate-trace:
    --slices: {type: int, required: true}
    --duration: {type: string, default: 30d}
    --mtbf: {type: string, required: true}
    --repair: {type: string, default: 30m}
    --fixed-repair: {type: flag}
    --shape: {type: float, default: 1.0}
    --correlated: {type: float, default: 0.0}
    --group-size: {type: int}
    --seed: {type: int, default: 0}
  elastic-fsm graph:
    --format:
      type: choice
      choices: [mermaid, dot]
      default: mermaid
    argument 1: {name: POLICY, type: string, required: true}
  elastic-fsm heal:
    --policy: {type: string, default: heal_cells}
    --cells-url: {type: string, required: true}
    --dry-run: {type: flag}
    --state-file: {type: string}
  elastic-fsm lint:
    --format:
      type: choice
      choices: [text, json, github]
      default: text
    --counterexamples: {type: string}
    argument 1: {name: POLICIES, type: string, required: true, repeatable: true}
  elastic-fsm policies: {}
  elastic-fsm replay:
    argument 1: {name: FILE, type: string, required: true}
  elastic-fsm report:
    argument 1: {name: RUN_DIR, type: string, required: true}
    --verify: {type: flag}
    --json: {type: flag}
    --html: {type: string}
  elastic-fsm run:
    --policy: {type: string, required: true}
    --slices: {type: int, required: true}
    --run-dir: {type: string, required: true}
    --checkpoint-dir: {type: string}
    --devices-per-slice: {type: int}
    --workers-per-slice: {type: int}
    --ray: {type: string}
    --slice-label: {type: string}
    --working-dir: {type: string}
    --env: {type: string, repeatable: true}
    --metrics: {type: string}
    argument 1: {name: SCRIPT, type: string, required: true}
    argument 2: {name: ARGS, type: string, repeatable: true}
  elastic-fsm show:
    argument 1: {name: POLICY, type: string, required: true}
  elastic-fsm simulate:
    argument 1: {name: POLICIES, type: string, required: true, repeatable: true}
    --trace: {type: string, required: true}
    --slices: {type: int}
    --duration: {type: string}
    --nodes-per-slice: {type: int, default: 1}
    --start-column: {type: string}
    --end-column: {type: string}
    --node-column: {type: string}
    --time-unit:
      type: choice
      choices: [ms, s, m, h, d]
    --date-order:
      type: choice
      choices: [day-first, month-first]
    --decimal-mark:
      type: choice
      choices: [point, comma]
    --costs-from: {type: string}
    --step-time: {type: string}
    --snapshot-cost: {type: string}
    --save-cost: {type: string}
    --write-cost: {type: string}
    --restore-cost: {type: string}
    --restart-cost: {type: string}
    --compile-cost: {type: string}
    --cold-start-cost: {type: string}
    --detect-time: {type: string}
    --notice-time: {type: string}
    --snapshot-survives:
      type: choice
      choices: [always, peers, never]
    --returns:
      type: choice
      choices: [polled, announced]
    --min-goodput: {type: string}
    --json: {type: flag}
    --html: {type: string}
    --svg: {type: string}
  elastic-fsm tune:
    argument 1: {name: POLICY, type: string, required: true}
    --trace: {type: string, required: true}
    --slices: {type: int}
    --duration: {type: string}
    --nodes-per-slice: {type: int, default: 1}
    --start-column: {type: string}
    --end-column: {type: string}
    --node-column: {type: string}
    --time-unit:
      type: choice
      choices: [ms, s, m, h, d]
    --date-order:
      type: choice
      choices: [day-first, month-first]
    --decimal-mark:
      type: choice
      choices: [point, comma]
    --costs-from: {type: string}
    --step-time: {type: string}
    --snapshot-cost: {type: string}
    --save-cost: {type: string}
    --write-cost: {type: string}
    --restore-cost: {type: string}
    --restart-cost: {type: string}
    --compile-cost: {type: string}
    --cold-start-cost: {type: string}
    --detect-time: {type: string}
    --notice-time: {type: string}
    --snapshot-survives:
      type: choice
      choices: [always, peers, never]
    --returns:
      type: choice
      choices: [polled, announced]
    --snapshot-every: {type: string}
    --checkpoint-every: {type: string}
    --min-slices: {type: string}
    --spares: {type: string}
    --wait: {type: string}
    --stable-for: {type: string}
    --holdout: {type: float, default: 0.3}
    -o: {type: string, default: tuned.yaml}
    --output: {type: string, default: tuned.yaml}
    --json: {type: flag}
  python -m elastic_fsm.task:
    --slices: {type: string, required: true}
    --workers-per-slice: {type: string, required: true}
    --run-dir: {type: string, required: true}
    --policy: {type: string, required: true}
    --checkpoint-dir: {type: string}
