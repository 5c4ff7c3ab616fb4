# Exported by elastic-fsm with a copy of own_table.yaml. Export again when that changes.
#
# What this file cannot express, or leaves to you:
# - healing, slices.stable_for: the scheduler replaces nodes by its own rules, with no quarantine.
# - retries.backoff, timeouts.wait: the scheduler decides how long a restart waits.
# - snapshot.every: a snapshot outlives a loss only if process 0 lives to write it to disk.
# - transitions: the scheduler sees only exit codes, not the edits to the table (bug, choose-again, complete, finish,
#   go-again, grow, heed-notice, keep-saving, last-save, leave, leave-now, likely-bug, missed-notice, my-bug,
#   my-choose-again, my-complete, my-finish, my-go-again, my-heed-notice, my-keep-saving, my-last-save, my-leave,
#   my-leave-now, my-likely-bug, my-missed-notice, my-no-slices, my-out-of-retries, my-out-of-time,
#   my-preempted-after-progress, my-retry, my-retry-after-crash, my-run, my-save-and-leave, my-start, my-stuck,
#   no-slices, out-of-retries, out-of-time, preempted-after-progress, retry, retry-after-crash, run, save-and-leave,
#   start, stuck). Each process obeys them, but no row can resize the job or recover it without a restart.
# - retries.total: a JobSet needs a limit, so it is 1000. The run itself keeps to retries.max.
# - preemption.grace: a pod asks for 30 s after SIGTERM. A spot node may give less.
# - The run folder /tmp/job/run is on the claim train-run, which must exist and be ReadWriteMany.
# - The image needs train.py, and a python3 that has elastic-fsm.
# - Add the pods' resources, such as GPUs or TPUs, and what places each slice on its nodes.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train-run
spec:
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  failurePolicy:
    maxRestarts: 1000
    restartStrategy: BlockingRecreate
    rules:
    - name: bug
      action: FailJobSet
      onJobFailureReasons:
      - PodFailurePolicy
      onJobFailureMessagePatterns:
      - 'rule at index 2'
    - name: outOfTime
      action: FailJobSet
      onJobFailureReasons:
      - DeadlineExceeded
    - name: preempted
      action: RestartJobSetAndIgnoreMaxRestarts
      onJobFailureReasons:
      - PodFailurePolicy
    - name: lost
      action: RestartJobSet
  replicatedJobs:
  - name: slice
    replicas: 1
    template:
      spec:
        completionMode: Indexed
        completions: 1
        parallelism: 1
        backoffLimit: 0
        podFailurePolicy:
          rules:
          - action: FailJob
            onPodConditions:
            - type: DisruptionTarget
              status: 'True'
          - action: FailJob
            onExitCodes:
              operator: In
              values: [143]
          - action: FailJob
            onExitCodes:
              operator: NotIn
              values: [42, 129, 131, 132, 133, 134, 135, 136, 137, 138, 139, 140, 141, 142, 143, 255]
        template:
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: 30
            containers:
            - name: worker
              image: 'registry.example/train:1'
              command:
              - python3
              args:
              - '-P'
              - '-m'
              - elastic_fsm.task
              - '--slices=1'
              - '--workers-per-slice=1'
              - '--run-dir=/tmp/job/run'
              - |-
                --policy={
                  "file": "own_table.yaml",
                  "policy": {
                    "version": 1,
                    "slices": {"min": 1, "max": "all", "sizes": "any", "poll_interval": "10s", "probe_timeout": "30s", "lease": "10s", "stable_for": "0s"},
                    "retries": {"max": 10, "unexplained": 3, "total": "never", "backoff": {"initial": "1s", "factor": 2, "max": "5m", "jitter": 0.1, "seed": 0}},
                    "timeouts": {"job": "never", "first_step": "30m", "step": "10m", "drain": "25s", "save": "30m", "wait": "5s", "resume": "10m"},
                    "snapshot": {"every": "2 steps"},
                    "checkpoint": {"every": "10m", "keep": 3},
                    "preemption": {"grace": "30s", "signals": ["SIGTERM"]},
                    "cleanup": {"clear_caches": false, "delete_live_arrays": false},
                    "healing": {"resume_delay": "0s", "cooldown": "0s", "timeout": "5m", "relapse_window": "1m", "backoff": {"initial": "2s", "factor": 2, "max": "5m"}, "quarantine": {"after": 3, "duration": "10m"}, "parallel": "all", "hold": {"above": "100%", "duration": "5m"}},
                    "exit_codes": {"preempted": 143, "restart": 42},
                    "errors": [],
                    "transitions": [
                      {"name": "my-save-and-leave", "from": ["RUNNING"], "on": ["terminate", "interrupt"], "to": "DRAINING", "do": ["checkpoint"]},
                      {"name": "my-keep-saving", "from": ["DRAINING"], "on": ["terminate", "interrupt"], "guard": "saving"},
                      {"name": "my-leave-now", "from": ["WAITING_FOR_SLICES", "RESUMING", "RUNNING", "DRAINING"], "on": ["terminate", "interrupt"], "to": "DRAINING", "outcome": "preempted"},
                      {"name": "my-leave", "from": ["DRAINING"], "on": ["drained", "stranded", "timeout", "job_timeout", "slice_down", "preempted", "transient", "unknown", "hang", "fatal", "out_of_memory"], "guard": "leaving", "to": "DRAINING", "outcome": "preempted"},
                      {"name": "my-start", "from": ["WAITING_FOR_SLICES"], "on": ["polled"], "guard": "usable_slices >= min_slices and not backing_off", "to": "RESUMING"},
                      {"name": "my-run", "from": ["RESUMING"], "on": ["resumed"], "to": "RUNNING"},
                      {"name": "my-finish", "from": ["RUNNING", "DRAINING"], "on": ["finished"], "to": "DRAINING", "do": ["checkpoint"]},
                      {"name": "my-complete", "from": ["DRAINING"], "on": ["drained"], "guard": "finished", "to": "DRAINING", "outcome": "completed"},
                      {"name": "my-go-again", "from": ["DRAINING"], "on": ["drained"], "to": "WAITING_FOR_SLICES"},
                      {"name": "my-heed-notice", "from": ["RUNNING"], "on": ["notice"], "to": "DRAINING", "do": ["checkpoint"]},
                      {"name": "my-choose-again", "from": ["RESUMING"], "on": ["notice", "misfit"], "to": "DRAINING", "do": ["abort"]},
                      {"name": "my-missed-notice", "from": ["DRAINING"], "on": ["timeout", "slice_down", "preempted"], "guard": "saving and noticed", "to": "DRAINING", "do": ["abort"]},
                      {"name": "my-preempted-after-progress", "from": ["RUNNING", "DRAINING"], "on": ["preempted"], "guard": "progressed", "to": "DRAINING", "do": ["abort"]},
                      {"name": "my-bug", "from": ["WAITING_FOR_SLICES", "RESUMING", "RUNNING", "DRAINING"], "on": ["fatal", "out_of_memory"], "to": "FAILED", "outcome": "failed"},
                      {"name": "my-likely-bug", "from": ["WAITING_FOR_SLICES", "RESUMING", "RUNNING", "DRAINING"], "on": ["unknown"], "guard": "lost_slices == 0 and unexplained_retries >= max_unexplained_retries", "to": "FAILED", "outcome": "failed"},
                      {"name": "my-last-save", "from": ["DRAINING"], "on": ["job_timeout"], "guard": "finished"},
                      {"name": "my-out-of-time", "from": ["WAITING_FOR_SLICES", "RESUMING", "RUNNING", "DRAINING"], "on": ["job_timeout"], "to": "FAILED", "do": ["snapshot"], "outcome": "failed"},
                      {"name": "my-no-slices", "from": ["WAITING_FOR_SLICES"], "on": ["timeout"], "to": "FAILED", "outcome": "failed"},
                      {"name": "my-stuck", "from": ["DRAINING"], "on": ["timeout", "stranded"], "guard": "not saving", "to": "DRAINING", "outcome": "restart"},
                      {"name": "my-out-of-retries", "from": ["WAITING_FOR_SLICES", "RESUMING", "RUNNING", "DRAINING"], "on": ["slice_down", "preempted", "transient", "unknown", "hang", "timeout", "crashed"], "guard": "retries >= max_retries or total_retries >= max_total_retries", "to": "FAILED", "outcome": "failed"},
                      {"name": "my-retry", "from": ["RESUMING", "RUNNING", "DRAINING"], "on": ["slice_down", "preempted", "transient", "unknown", "hang", "timeout"], "to": "DRAINING", "do": ["abort", "charge"]},
                      {"name": "my-retry-after-crash", "from": ["WAITING_FOR_SLICES"], "on": ["crashed"], "do": ["charge"]}
                    ]
                  },
                  "lines": {
                    "own_table.yaml": {"slices.min": [3, 15], "timeouts.wait": [5, 18], "snapshot.every": [4, 19], "row 0": [7, 5], "row 1": [8, 5], "row 2": [9, 5], "row 3": [10, 5], "row 4": [12, 5], "row 5": [14, 5], "row 6": [15, 5], "row 7": [16, 5], "row 8": [17, 5], "row 9": [18, 5], "row 10": [19, 5], "row 11": [20, 5], "row 12": [22, 5], "row 13": [24, 5], "row 14": [25, 5], "row 15": [27, 5], "row 16": [28, 5], "row 17": [29, 5], "row 18": [30, 5], "row 19": [31, 5], "row 20": [33, 5], "row 21": [34, 5]},
                    "/opt/site-packages/elastic_fsm/policies/pause_resume.yaml": {"slices.max": [8, 8], "slices.sizes": [9, 10], "slices.poll_interval": [10, 18], "slices.probe_timeout": [11, 18], "slices.lease": [12, 10], "slices.stable_for": [13, 15], "retries.max": [16, 8], "retries.unexplained": [17, 16], "retries.total": [18, 10], "retries.backoff.initial": [19, 22], "retries.backoff.factor": [19, 34], "retries.backoff.max": [19, 42], "retries.backoff.jitter": [19, 54], "retries.backoff.seed": [19, 65], "timeouts.job": [21, 17], "timeouts.first_step": [21, 36], "timeouts.step": [21, 47], "timeouts.drain": [21, 59], "timeouts.save": [21, 70], "timeouts.resume": [21, 93], "checkpoint.every": [24, 21], "checkpoint.keep": [24, 32], "preemption.grace": [25, 21], "preemption.signals": [25, 35], "cleanup.clear_caches": [26, 25], "cleanup.delete_live_arrays": [26, 52], "healing.resume_delay": [30, 17], "healing.cooldown": [31, 13], "healing.timeout": [32, 12], "healing.relapse_window": [33, 19], "healing.backoff.initial": [34, 22], "healing.backoff.factor": [34, 34], "healing.backoff.max": [34, 42], "healing.quarantine.after": [35, 23], "healing.quarantine.duration": [35, 36], "healing.parallel": [36, 13], "healing.hold.above": [37, 17], "healing.hold.duration": [37, 33], "exit_codes.preempted": [27, 25], "exit_codes.restart": [27, 39]}
                  }
                }
              - '--'
              - train.py
              - '3'
              env:
              - name: ELASTIC_FSM_JOB
                valueFrom:
                  fieldRef:
                    fieldPath: 'metadata.labels[''jobset.sigs.k8s.io/jobset-uid'']'
              - name: ELASTIC_FSM_RESTARTS
                valueFrom:
                  fieldRef:
                    fieldPath: 'metadata.labels[''jobset.sigs.k8s.io/restart-attempt'']'
              - name: ELASTIC_FSM_SLICE
                valueFrom:
                  fieldRef:
                    fieldPath: 'metadata.labels[''jobset.sigs.k8s.io/job-index'']'
              - name: ELASTIC_FSM_WORKER
                valueFrom:
                  fieldRef:
                    fieldPath: 'metadata.annotations[''batch.kubernetes.io/job-completion-index'']'
              - name: ELASTIC_FSM_JOBSET
                valueFrom:
                  fieldRef:
                    fieldPath: 'metadata.labels[''jobset.sigs.k8s.io/jobset-name'']'
              - name: ELASTIC_FSM_COORDINATOR
                value: '$(ELASTIC_FSM_JOBSET)-slice-0-0.$(ELASTIC_FSM_JOBSET):8476'
              volumeMounts:
              - name: run-dir
                mountPath: '/tmp/job/run'
                subPath: tmp/job/run
            volumes:
            - name: run-dir
              persistentVolumeClaim:
                claimName: train-run
