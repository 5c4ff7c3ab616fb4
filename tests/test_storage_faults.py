"""Storage that is shared, moved, unmounted, full, or cut off in the middle of a write."""

import contextlib
import errno
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import jax.numpy as jnp
import pytest
from support import bits, delete_at_once, init_fn, journal, quick, rows_taken, step_fn, wait_until

from elastic_fsm import ElasticRuntimeError, load_checkpoint, run_with_policy
from elastic_fsm.checkpoint import array_store
from elastic_fsm.checkpoint.file_systems import MountedFileSystem
from elastic_fsm.runtime.history import read_history

POLICY = quick(checkpoint={"every": "2 steps", "keep": 2}, retries={"max": 2})


def run(run_dir, num_steps, location=None, at_step=None, policy=POLICY, init=init_fn):
    """Returns the steps that ran. `at_step` has a function to call at each of some steps."""
    taken = []

    def step(state, ctx):
        taken.append(ctx.step)
        (at_step or {}).get(ctx.step, lambda: None)()
        return step_fn(state, ctx) if init is init_fn else state

    run_with_policy(step, policy, init_fn=init, num_steps=num_steps, run_dir=run_dir, checkpoint_dir=location)
    return taken


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_restarted_run_neither_adopts_nor_deletes_another_runs_checkpoints(tmp_path):
    """C1"""
    run(tmp_path / "a", 2, tmp_path / "shared")
    assert run(tmp_path / "b", 6, tmp_path / "shared") == [2, 3, 4, 5]
    before = contents(tmp_path / "shared")
    with pytest.raises(ElasticRuntimeError, match=r"shared/6 was written by another run"):
        run(tmp_path / "a", 6, tmp_path / "shared")
    assert contents(tmp_path / "shared") == before


def test_a_live_run_stops_when_another_has_written_to_its_location(tmp_path):
    """C1"""
    with pytest.raises(ElasticRuntimeError, match="written by another run"):
        run(tmp_path / "a", 8, tmp_path / "shared", {0: lambda: run(tmp_path / "b", 3, tmp_path / "shared")})
    assert sorted(folder.name for folder in (tmp_path / "shared").iterdir()) == ["2", "3"]


def test_a_run_whose_directory_was_moved_leaves_a_new_run_at_its_old_path_alone(tmp_path):
    """C1"""
    run(tmp_path / "other", 1)
    expected = {path.relative_to(tmp_path / "other") for path in contents(tmp_path / "other")}

    def swap():
        (tmp_path / "run").rename(tmp_path / "moved")
        (tmp_path / "other").rename(tmp_path / "run")

    with pytest.raises(ElasticRuntimeError, match="has been moved, deleted or unmounted"):
        run(tmp_path / "run", 4, at_step={0: swap})
    assert {path.relative_to(tmp_path / "run") for path in contents(tmp_path / "run")} == expected


@pytest.mark.parametrize("deleted", ["run", "far"])
def test_a_deleted_directory_is_not_made_again(tmp_path, deleted):
    """C2"""
    location = tmp_path / "far" if deleted == "far" else None
    with pytest.raises(ElasticRuntimeError, match=r"failed 3 times .*has been moved, deleted or unmounted"):
        run(tmp_path / "run", 4, location, {0: lambda: delete_at_once(tmp_path / deleted)})
    assert not (tmp_path / deleted).exists()


@contextlib.contextmanager
def mounted(folder, *source):
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", *source, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", "--quiet", folder])


@pytest.mark.cluster
def test_nothing_is_written_under_an_unmounted_volume_and_the_write_succeeds_once_it_is_back(tmp_path):
    """C2"""
    volume, policy = tmp_path / "volume", quick(checkpoint={"every": "2 steps"}, retries={"max": "never"})
    with mounted(tmp_path / "disk", "-t", "tmpfs", "none") as disk, mounted(volume, "--bind", disk):

        def mount_again():
            wait_until(lambda: "write-again" in rows_taken(tmp_path / "run"))
            assert not list(volume.iterdir())
            subprocess.run(["mount", "--bind", disk, volume], check=True)

        run(tmp_path / "run", 4, volume, {0: lambda: subprocess.run(["umount", volume]), 3: mount_again}, policy)
        assert (disk / "4").exists()


@pytest.mark.cluster
def test_a_disk_that_fills_inside_an_array_is_named_as_the_cause(tmp_path):
    """C8"""
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=2m", "none") as disk:
        with pytest.raises(OSError, match="No space left on device") as raised:
            run(tmp_path / "run", 2, disk, init=lambda ctx: jnp.ones(2**20))
        assert (raised.value.errno, list(disk.iterdir())) == (errno.ENOSPC, [])
    assert any("No space left on device" in line.get("message", "") for line in journal(tmp_path / "run"))


@pytest.fixture
def no_directory_renames(monkeypatch):
    """As on GCS FUSE."""

    def rename(self, target, sound=Path.rename):
        if self.is_dir():
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return sound(self, target)

    monkeypatch.setattr(Path, "rename", rename)


def test_a_run_works_where_a_directory_cannot_be_renamed(tmp_path, no_directory_renames):
    """C6"""
    run(tmp_path, 6)
    shutil.rmtree(tmp_path / "checkpoints/6/default")
    assert run(tmp_path, 7) == [4, 5, 6]
    assert sorted(path.name[0] for path in tmp_path.glob("[cdu]*/*")) == ["6", "6", "7"]


def test_the_journal_is_synced_after_a_transition(tmp_path, monkeypatch):
    """C6"""
    synced = []
    monkeypatch.setattr(
        os,
        "fsync",
        lambda fd: synced.append(
            Path(f"/proc/self/fd/{fd}").resolve().name == "journal.jsonl" and rows_taken(tmp_path)
        ),
    )
    run(tmp_path, 1, at_step={0: lambda: wait_until(lambda: rows_taken(tmp_path) in synced)})
    assert synced[-1][-1] == "complete"


@pytest.mark.parametrize("bit", range(8))
def test_a_flipped_bit_in_a_manifests_version_is_damage(tmp_path, bit):
    """C7"""
    run(tmp_path, 4)
    manifest = tmp_path / "checkpoints/4/elastic_fsm.json"
    manifest.write_bytes(manifest.read_bytes().replace(b'"version": 2', b'"version": ' + bytes([ord("2") ^ 1 << bit])))
    assert run(tmp_path, 5) == [2, 3, 4]


@pytest.mark.parametrize("place", [0, 3, -1])
def test_a_flipped_bit_in_a_journal_lines_version_is_damage(tmp_path, place, caplog):
    """C7"""
    run(tmp_path, 2)
    lines = (tmp_path / "journal.jsonl").read_bytes().splitlines(keepends=True)
    for bit in range(8):
        flipped = lines.copy()
        flipped[place] = lines[place].replace(b'"version": 1', b'"version": ' + bytes([ord("1") ^ 1 << bit]), 1)
        (tmp_path / "journal.jsonl").write_bytes(b"".join(flipped))
        assert read_history(tmp_path / "journal.jsonl").stored_step == 2
    assert caplog.text.count("skipped a damaged line") == 8
    assert run(tmp_path, 3) == [2]


@pytest.mark.parametrize("renames", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_write_cut_off_before_any_operation_leaves_the_old_checkpoint_or_the_new(tmp_path, request, renames):
    """From that operation on, nothing changes on the disk any more, as if the host had died."""
    if not renames:
        request.getfixturevalue("no_directory_renames")
    policy = quick(checkpoint={"keep": 1})
    expected = {
        steps: bits(run_with_policy(step_fn, policy, init_fn=init_fn, num_steps=steps).state) for steps in (1, 2)
    }
    operations = [(array_store, name) for name in ("write_files", "write_stores", "merge_stores")]
    operations += [
        (MountedFileSystem, name) for name in ("delete", "delete_if_empty", "rename_folder", "transfer_file")
    ]
    run(tmp_path / "original", 1, policy=policy)
    survivors = []
    for count in itertools.count():
        run_dir, done = shutil.copytree(tmp_path / "original", tmp_path / str(count)), itertools.count()

        def unless_dead(sound, count=count, done=done):
            def operation(*arguments):
                if next(done) >= count:
                    raise OSError("cut off")
                return sound(*arguments)

            return operation

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(ElasticRuntimeError):
            for owner, name in operations:
                patch.setattr(owner, name, unless_dead(getattr(owner, name)))
            run(run_dir, 2, policy=policy)
            break
        loaded = bits(load_checkpoint(run_dir))
        survivors.append(2 - len(run(run_dir, 2, policy=policy)))
        assert (loaded, bits(load_checkpoint(run_dir))) == (expected[survivors[-1]], expected[2])
        assert not list(run_dir.glob("damaged")) + list(run_dir.glob("unfinished/*"))
    assert (survivors, set(survivors)) == (sorted(survivors), {1, 2})
