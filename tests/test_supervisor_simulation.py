"""The production supervisor against fake hosts: seeded histories, planted faults, and single scenarios."""

import pytest
from simulate_supervisor import simulate
from simulation import faults
from simulation.history import Violation, recover, run_episode, run_history, simulated_world, wait
from simulation.workers import BUSY_ERROR, SIGKILL
from simulation.world import Scenario

from elastic_fsm.machine import blame, events, observation, timing
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger
from elastic_fsm.runtime.history import History
from elastic_fsm.supervisor import core
from elastic_fsm.supervisor.departures import Departures

RESIZING = Scenario(policy="replica_resize")


def charges(world):
    return world.machine.budget.total_retries


def worker_on(world, index):
    return next(worker for worker in world.workers if worker.slice == index)


def expect_fault(world, *slices, retries=1):
    world.charges_allowed += retries
    world.may_be_blamed.update(slices)
    world.may_be_avoided.update(slices)


def restored_steps(world):
    return [line["input"]["step"] for line in world.journal if line["event"] == "resumed"]


def messages(world):
    return "\n".join(line.get("message", "") for line in world.journal)


def lose_hosts(world, *slices, down_for):
    expect_fault(world, *slices)
    for index in slices:
        world.down_for[f"host {index}.0"] = down_for
        world.slots[index][0].stop_agent(keeps_memory=False)


def cut_off(world, seconds_by_slice):
    expect_fault(world, *seconds_by_slice)
    for index, seconds in seconds_by_slice.items():
        host = world.slots[index][0]
        host.link.is_cut, host.cut_until = True, world.loop.now + seconds


def sizes(world):
    return [len(line["slices"]) for line in world.journal if line.get("row") == "start"]


def test_seeded_histories_break_no_rule():
    assert simulate(1500)[0] >= 1500


@pytest.mark.long
def test_ten_thousand_faults_break_no_rule():
    assert simulate(10_000, first_seed=1000)[0] >= 10_000


def test_a_seed_repeats_its_history_exactly():
    assert run_history(7).journal == run_history(7).journal != run_history(8).journal


def blame_no_slice_for_an_error(monkeypatch):
    monkeypatch.setattr(blame, "_has_bad_hardware", lambda *_: False)


def wait_for_ever_for_a_killed_worker(monkeypatch):
    monkeypatch.setattr(timing, "kill_timeout", lambda *_: 1e9)
    monkeypatch.setattr(timing, "fork_server_kill_timeout", lambda *_: 2.0)


def discard_the_snapshot_with_the_fork_server(monkeypatch):
    def diagnose(policy, reports, history, sound=blame.diagnose_failure):
        diagnosis = sound(policy, reports, history)
        is_fork_server = reports[0].lost_with is blame.LostWith.FORK_SERVER
        return replace(diagnosis, faulty=frozenset(range(4))) if is_fork_server else diagnosis

    monkeypatch.setattr(blame, "diagnose_failure", diagnose)
    monkeypatch.setattr(blame.Suspects, "avoiding", lambda self, policy, slices, now: self)


def restart_the_workers_after_a_failed_write(monkeypatch):
    monkeypatch.setattr(
        observation, "_write_failed", lambda _, state, event: (state, event.kind if state.live else None)
    )


@pytest.mark.parametrize(
    ("plant", "fault", "complaint"),
    [
        (blame_no_slice_for_an_error, faults.break_gpu, "ECC errors|more than one retry"),
        (wait_for_ever_for_a_killed_worker, faults.leave_worker_unreapable, "ended needlessly: SystemExit"),
        (discard_the_snapshot_with_the_fork_server, faults.kill_fork_server, "lost although a copy survived"),
        (restart_the_workers_after_a_failed_write, faults.fail_writes, "charged more than once"),
    ],
)
def test_the_simulation_catches_a_planted_fault(plant, fault, complaint, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation):
        simulate(1500)
    one_host = Scenario(policy="replica_resize", is_one_host=True)
    with pytest.raises(Violation, match=complaint), simulated_world(0, one_host) as world:
        for _ in range(5):
            run_episode(world, [fault])


def test_the_simulation_catches_a_new_supervisor_that_ignores_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(core, "find_snapshot", lambda *_: None)
    with pytest.raises(Violation, match="lost although a copy survived"):
        simulate(1500)


def test_the_simulation_catches_an_agent_that_is_let_go_too_soon(monkeypatch):
    def evict_while_waiting():
        with simulated_world(0, Scenario(checkpoint_every=1000)) as world:
            lose_hosts(world, 0, down_for=100)
            wait(world, 5)
            world.may_be_blamed.add(1)
            world.slots[1][0].leave()  # it has the only copy of slice 0's shards
            wait(world, 5)
            assert world.storage.step == world.committed_step

    evict_while_waiting()
    monkeypatch.setattr(Departures, "_must_write_first", lambda self: False)
    with pytest.raises(Violation, match="let go with the only copy"):
        evict_while_waiting()


@pytest.mark.parametrize("scenario", [RESIZING, Scenario(spares=1)], ids=["shrinks", "uses a spare"])
def test_a_slice_with_ecc_errors_is_left_out_after_one_retry(scenario):
    with simulated_world(0, scenario) as world:
        expect_fault(world, 1, retries=0)
        world.bad_gpus.add(1)
        commits = world.commits
        assert wait(world, 60, until=lambda: world.commits > commits + 1)
        assert (world.machine.active, charges(world)) == ((0, 2), 1)


def test_a_slice_with_one_ecc_error_is_tried_again_if_the_job_cannot_run_without_it():
    with simulated_world(0, Scenario()) as world:
        expect_fault(world, 1, retries=0)
        world.bad_gpus.add(1)
        wait(world, 60, until=lambda: charges(world))
        world.bad_gpus.clear()
        failed_at, commits = world.loop.now, world.commits
        assert wait(world, 60, until=lambda: world.commits > commits)
        assert world.machine.active == (0, 1, 2)
        assert world.loop.now - failed_at < world.policy.healing.blame.avoid_for


def test_devices_that_are_busy_at_a_restart_are_the_fault_of_their_slice():
    with simulated_world(0, RESIZING) as world:
        expect_fault(world, 2)
        world.busy_devices.add(2)
        worker_on(world, 2).die(SIGKILL)
        recover(world)
        assert world.machine.active == (0, 1)
        assert f"slice_down (rank 2 on slice 2: {BUSY_ERROR[1]}; its host is host 2.0), with slice 2 down" in messages(
            world
        )


def test_a_slice_that_hangs_twice_with_a_live_heartbeat_is_left_out():
    with simulated_world(0, RESIZING) as world:
        for _ in range(2):
            expect_fault(world, 1)
            worker_on(world, 1).is_stuck = True
            recover(world)
        assert [line["slices"] for line in world.journal if line.get("row") == "start"][1:3] == [(0, 1, 2), (0, 2)]
        assert messages(world).count("rank 1 on slice 1 is behind the others") == 2


@pytest.mark.parametrize(("scenario", "active"), [(RESIZING, (0, 2)), (Scenario(), (0, 1, 2))])
def test_the_job_goes_on_without_a_worker_that_cannot_be_reaped(scenario, active):
    with simulated_world(0, scenario) as world:
        expect_fault(world, 1)
        stuck = worker_on(world, 1)
        stuck.is_frozen = stuck.is_unreapable = True
        recover(world)
        assert (world.machine.active, charges(world)) == (active, 1)
        stuck.host.reap(stuck, SIGKILL)
        wait(world, 5)
        assert (world.machine.active, charges(world)) == ((0, 1, 2), 1)


def test_the_log_says_when_the_job_shrinks_and_grows():
    with simulated_world(0, RESIZING) as world:
        expect_fault(world, 1)
        world.down_for["host 1.0"] = 5
        world.slots[1][0].stop_agent(keeps_memory=False)
        recover(world)
        assert "starting attempt 2 on slices 0, 2, shrinking from 3 slices to 2" in messages(world)
        assert "then growing from 2 to 3 slices" in messages(world)


def test_a_supervisor_that_is_paused_for_a_minute_loses_nothing():
    with simulated_world(0, Scenario()) as world:
        world.loop.pause_supervisor(60)
        recover(world)
        assert (world.machine.budget.attempt, charges(world)) == (1, 0)


def test_failed_writes_are_retried_while_the_same_workers_go_on():
    with simulated_world(0, Scenario()) as world:
        world.storage.failures, before = 4, world.storage.step
        assert wait(world, 60, until=lambda: world.storage.step != before)
        assert (world.machine.budget.attempt, messages(world).count("writing it again")) == (1, 4)


def test_a_snapshot_is_copied_again_after_a_loss_so_that_it_survives_the_next():
    with simulated_world(0, Scenario(checkpoint_every=1000)) as world:
        committed = world.committed_step
        for index in range(3):
            attempt = world.machine.budget.attempt
            expect_fault(world, index)
            world.slots[index][0].stop_agent(keeps_memory=False)
            wait(world, 60, lambda at=attempt: world.machine.budget.attempt > at and world.machine.phase == "RUNNING")
            wait(world, 1.5)  # past the first step, and before the next snapshot
        assert restored_steps(world) == [0, committed, committed, committed]


def test_the_checkpoint_is_restored_once_both_copies_of_a_shard_are_lost():
    with simulated_world(0, Scenario()) as world:
        wait(world, 60, until=lambda: world.committed_step == 8)
        expect_fault(world, 0, 1)
        for index in (0, 1):
            world.slots[index][0].stop_agent(keeps_memory=False)
        recover(world)
        assert (restored_steps(world), charges(world)) == ([0, 6], 1)


def test_a_job_with_one_slice_keeps_its_snapshot_when_only_a_worker_dies():
    with simulated_world(0, Scenario(slices=1, workers_per_slice=2, checkpoint_every=1000)) as world:
        committed = world.committed_step
        run_episode(world, [faults.kill_worker])
        assert restored_steps(world)[1] >= committed > 0


@pytest.mark.parametrize("seed", range(5))
def test_a_death_is_the_root_cause_although_its_news_comes_after_its_peers_errors(seed):
    """marin-community/marin issue 5747"""
    with simulated_world(seed, Scenario()) as world:
        expect_fault(world, 0)
        wait(world, 0.3)
        world.slots[0][0].link.stalled_until = world.loop.now + 3
        worker_on(world, 0).die(SIGKILL)
        recover(world)
        assert (
            "slice_down (rank 0 on slice 0 was killed by SIGKILL; its host is host 0.0), with slice 0 down"
            in messages(world)
        )


def test_a_notice_costs_no_step_and_no_retry():
    with simulated_world(0, Scenario()) as world:
        run_episode(world, [faults.give_notice])
        [stopped] = [line["step"] for line in world.journal if line["event"] == "drained"]
        assert (restored_steps(world), charges(world)) == ([0, stopped], 0)


def test_a_death_during_a_drain_falls_back_to_the_last_commit_at_no_charge():
    with simulated_world(0, Scenario()) as world:
        committed, doomed = world.committed_step, worker_on(world, 1)
        expect_fault(world, 1, retries=0)
        doomed.post(events.Noticed(frozenset({1})))
        wait(world, 0.01)
        doomed.die(SIGKILL)
        recover(world)
        assert [line["row"] for line in world.journal if "row" in line][2:4] == ["heed-notice", "missed-notice"]
        assert restored_steps(world) == [0, committed]


def test_a_slice_that_fails_at_every_start_is_quarantined():
    """marin-community/marin issue 4783"""
    with simulated_world(0, RESIZING) as world:
        expect_fault(world, 2)
        world.busy_devices.add(2)
        worker_on(world, 2).die(SIGKILL)
        wait(world, 120, until=lambda: charges(world) == 4)
        assert not wait(world, world.policy.healing.quarantine.duration - 1, until=lambda: charges(world) > 4)
        assert world.machine.active == (0, 1)


def test_living_workers_hear_that_a_bug_has_failed_the_run():
    with simulated_world(0, Scenario()) as world:
        worker_on(world, 1).raise_error(Trigger.FATAL, "ZeroDivisionError: my own bug")
        world.loop.run_until(world.run.done, world.loop.now + 60)
        assert str(world.run.result()) == "rank 1 on slice 1: ZeroDivisionError: my own bug; its host is host 1.0"
        assert (Outcome.FAILED in world.heard, world.disk_at_end) == (True, world.committed_step)


def test_the_next_attempts_listeners_hear_of_the_hang_that_ended_the_last():
    with simulated_world(0, Scenario()) as world:
        run_episode(world, [faults.hang_with_heartbeat])
        assert Trigger.HANG in world.heard


def test_a_worker_that_finishes_alone_is_a_bug():
    with simulated_world(0, Scenario()) as world:
        worker_on(world, 0).post(events.Finished(1))
        worker_on(world, 0).is_stuck = True
        world.loop.run_until(world.run.done, world.loop.now + 60)
        assert "and others did not" in str(world.run.result())


def test_a_drain_whose_step_hangs_writes_the_snapshot_before_it():
    with simulated_world(0, Scenario(checkpoint_every=1000)) as world:
        worker_on(world, 1).is_stuck = True
        world.send_signal("SIGTERM")
        world.loop.run_until(world.run.done, world.loop.now + 60)
        assert (world.machine.ending.outcome, world.disk_at_end) == (Outcome.PREEMPTED, world.committed_step)


def test_the_job_waits_for_a_lost_host_and_asks_the_scripts_probe_meanwhile():
    with simulated_world(0, Scenario(has_probe=True)) as world:
        expect_fault(world, 2)
        world.down_for["host 2.0"] = 100
        world.slots[2][0].stop_agent(keeps_memory=False)
        wait(world, 50)
        assert (world.machine.phase, [worker.rank for worker in world.workers]) == (State.WAITING_FOR_SLICES, [0])
        recover(world)
        assert charges(world) == 1


IN_MEMORY = Scenario(policy="replica_resize", checkpoint_every=1000)


def test_hosts_that_return_from_a_partition_one_by_one_are_all_waited_for():
    with simulated_world(0, IN_MEMORY) as world:
        committed = world.committed_step
        cut_off(world, {0: 20, 1: 24, 2: 28})
        recover(world)
        assert (restored_steps(world), sizes(world), charges(world)) == ([0, committed], [3, 3], 1)


def test_a_new_supervisor_waits_longer_for_hosts_that_it_cannot_restore_without():
    with simulated_world(0, IN_MEMORY) as world:
        committed = world.committed_step
        cut_off(world, {0: 30, 1: 30})
        world.kill_supervisor(down_for=1)
        recover(world)
        assert (restored_steps(world), charges(world)) == ([0, committed], 1)


def test_a_new_supervisor_shrinks_from_memory_without_a_host_that_died_with_the_last():
    with simulated_world(0, IN_MEMORY) as world:
        committed = world.committed_step
        lose_hosts(world, 1, down_for=100)
        world.kill_supervisor(down_for=1)
        wait(world, 20)
        assert (restored_steps(world), world.machine.active, charges(world)) == ([0, committed], (0, 2), 1)


def test_a_new_supervisor_ignores_a_snapshot_that_the_run_has_passed(monkeypatch):
    def restored_when_only_a_stale_host_is_left():
        with simulated_world(0, Scenario(policy="replica_resize", is_sharded=False, checkpoint_every=1000)) as world:
            cut_off(world, {0: 40})
            wait(world, 30)
            lose_hosts(world, 1, 2, down_for=1000)
            world.kill_supervisor(down_for=15)
            wait(world, 90)
            return restored_steps(world)[-1]

    assert restored_when_only_a_stale_host_is_left() == 0
    monkeypatch.setattr(History, "may_continue_from", lambda *_: True)
    assert restored_when_only_a_stale_host_is_left() > 0


def test_a_supervisor_that_keeps_dying_uses_up_the_retries_and_saves_the_snapshot():
    with simulated_world(0, IN_MEMORY) as world:
        committed = world.committed_step
        while not world.run.done():
            expect_fault(world)
            attempt = world.machine.budget.attempt
            world.kill_supervisor(down_for=0.1)
            world.loop.run_until(lambda at=attempt: world.run.done() or world.machine.budget.attempt > at, 1e9)
        assert (world.machine.ending.outcome, world.disk_at_end) == (Outcome.FAILED, committed)


def test_a_new_supervisor_keeps_a_suspect_host_out():
    with simulated_world(0, RESIZING) as world:
        expect_fault(world, 1)
        world.bad_gpus.add(1)
        wait(world, 10, until=lambda: world.machine.active == (0, 2))
        world.kill_supervisor(down_for=0.1)
        wait(world, 3)
        assert sizes(world) == [3, 2, 2]


def test_a_host_under_notice_stays_out_although_another_of_its_slice_is_replaced():
    with simulated_world(0, Scenario(policy="replica_resize", slices=2, workers_per_slice=2)) as world:
        expect_fault(world, 1, retries=0)
        noticed_at = world.loop.now
        world.slots[1][0].workers[0].post(events.Noticed(frozenset({1})))
        wait(world, 4)
        world.slots[1][1].stop_agent(keeps_memory=False)
        assert wait(world, 60, until=lambda: len(sizes(world)) == 3)
        assert sizes(world) == [2, 1, 2] and world.loop.now > noticed_at + world.policy.preemption.grace


def test_a_write_whose_hosts_are_all_cut_off_fails_once_and_waits_for_them():
    """Each further try would fail at once, and a long outage would use up the retries."""
    with simulated_world(0, Scenario()) as world:
        world.storage.delays.append(15)
        wait(world, 60, until=lambda: world.supervisor.state.checkpoints.writing)
        cut_off(world, dict.fromkeys(range(3), 300))
        assert not world.loop.run_until(world.run.done, world.loop.now + 290)
        assert world.machine.failed_writes == 1
        assert wait(world, 60, until=lambda: world.storage.step)
