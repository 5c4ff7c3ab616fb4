"""A soak of real faults across hosts: `isolated.sh python chaos_hosts.py [FAULTS] [SEED]`.

The seed fixes the order of the faults, but not their timing. Only a fault that is confirmed counts.
"""

import collections
import random
import time

import chaos_checks as checks
from chaos import main
from chaos_cluster import HOSTS, ChaoticJob
from chaos_faults import DEATH, FAULTS, NAN, Target

# Only a process that lives long can show a leak. So one host keeps its helpers, and one supervisor lasts for a while.
LONG_LIVED_HOST = HOSTS[0]
LONG_SUPERVISOR_SHARE = 0.6
FAULTS_TO_JUDGE_USAGE = 80
MOST_TRIES = 5


def plan(count, chance):
    """One fault of each kind, and the rest dealt by weight. No supervisor dies in the middle of the list."""
    deck = [fault for fault in FAULTS for _ in range(fault.weight)]
    faults = list({fault.kind: fault for fault in chance.sample(deck, len(deck))}.values())
    while len(faults) < count:
        faults += chance.sample(deck, len(deck))
    faults = chance.sample(faults[:count], count)
    harmless = [index for index, fault in enumerate(faults) if fault.kind != DEATH]
    middle = set(chance.sample(harmless, min(len(harmless), int(LONG_SUPERVISOR_SHARE * count))))
    ends = [fault for index, fault in enumerate(faults) if index not in middle]
    return ends[: len(ends) // 2] + [faults[index] for index in sorted(middle)] + ends[len(ends) // 2 :]


def find_target(job, fault, chance):
    """None while the fault cannot strike."""
    since = len(job.journal)
    line = job.journal[since - 1]
    if line["state"] not in ("RESUMING", "RUNNING") or "head" in job.lasting:
        return None
    if fault.needs_steps and line["event"] not in ("committed", "checked"):
        return None
    if fault.kind == NAN and line.get("numerics", {}).get("fault"):  # a second so soon would not be taken as passing
        return None
    spared = job.lasting.keys() | ({LONG_LIVED_HOST} if fault.ends_helpers else set())
    names = [HOSTS[index] for index in line["slices"] if HOSTS[index] not in spared]
    return Target(job, chance.choice(names), since, chance) if names else None


def strike(job, fault, chance, usage):
    """Gives what it struck, and whether that was confirmed."""
    if chance.random() < 0.7:  # else it strikes the last fault's recovery
        job.await_commit()
        usage.sample(job)
    checks.assert_no_orphan(job)
    job.until(lambda: find_target(job, fault, chance))
    time.sleep(chance.random() / 5)
    target = job.until(lambda: find_target(job, fault, chance))
    where = f"{target.name}, {job.journal[target.since - 1]['state']}"
    return where, fault.strike(target)


def finish(job):
    """In a pause there are no workers, so all the next ones see the file."""
    job.until(lambda: not job.lasting)
    job.await_commit()
    checks.assert_no_orphan(job)
    assert job.ctl("pause")
    job.until(job.has_every_host)
    (job.folder / "finish").touch()
    job.command("ctl", job.run_dir, "resume")  # the run may end before it answers
    job.ends_with(0)  # which also demands that no process is left


def print_counts(struck, unconfirmed):
    for kind in dict.fromkeys(fault.kind for fault in FAULTS):
        faults = [fault for fault in FAULTS if fault.kind == kind]
        print(f"{sum(struck[fault] for fault in faults):5} {kind}")
        for fault in filter(struck.__contains__, faults):
            print(f"{struck[fault]:11} {fault.name}")
    print(f"{unconfirmed:5} more were not confirmed, and do not count")


def run_chaos(folder, count, seed):
    """Gives how many faults of each kind struck, and the number of steps."""
    chance, usage, start = random.Random(seed), checks.UsageWatch(), time.monotonic()
    struck, unconfirmed = collections.Counter(), 0
    (broken := folder / "broken").mkdir()
    with ChaoticJob(broken).start(*HOSTS) as job:
        job.await_commit()
        for number, fault in enumerate(plan(count, chance), 1):
            for _ in range(MOST_TRIES):
                where, is_confirmed = strike(job, fault, chance, usage)
                remark = "" if is_confirmed else ": not confirmed"
                print(f"{number:4} {time.monotonic() - start:7.1f}s {fault.name} ({where}){remark}", flush=True)
                if is_confirmed:
                    break
                unconfirmed += 1
            assert is_confirmed, f"{fault.name} was not confirmed in {MOST_TRIES} tries"
            struck[fault] += 1
        finish(job)
    print_counts(struck, unconfirmed)
    steps = checks.assert_same_as_unbroken(broken, folder / "unbroken")
    checks.assert_one_loss_repeats_no_commit(job)
    print(f"replaying the journal gives the same {checks.assert_journal_verifies(job.run_dir):,} decisions")
    print("private memory, from the second fifth of a process's life to the last:")
    usage.check(must_judge_every_role=count >= FAULTS_TO_JUDGE_USAGE)
    print(f"it took {(time.monotonic() - start) / 60:.1f} minutes")
    return collections.Counter(fault.kind for fault in struck.elements()), steps


if __name__ == "__main__":
    main(run_chaos)
