"""Checkpoints outside the run directory: in another directory, and in a bucket."""

import itertools
import json
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import fsspec
import orbax.checkpoint as ocp
import pytest
from bucket_server import BucketServer, Refused
from click.testing import CliRunner
from etils.epath.backend import fsspec_backend
from support import bits, init_fn, journal, quick, step_fn

from elastic_fsm import ElasticRuntimeError, Listener, load_checkpoint, run_with_policy
from elastic_fsm.api import checkpoint_location
from elastic_fsm.checkpoint import catalog
from elastic_fsm.cli import main

URL = "gs://bucket/run"
MANIFEST = "elastic_fsm.json"
UNFINISHED = "elastic-fsm-unfinished"
DAMAGED = "elastic-fsm-damaged"


def policy(keep=3):
    return quick(checkpoint={"every": "2 steps", "keep": keep})


def run(run_dir, location, num_steps, keep=3):
    """Runs the job, checks its result against an unbroken run's, and returns the steps that this call ran."""
    taken = []

    def counted(state, ctx):
        taken.append(ctx.step)
        return step_fn(state, ctx)

    options = {"init_fn": init_fn, "num_steps": num_steps}
    result = run_with_policy(counted, policy(keep), run_dir=run_dir, checkpoint_dir=location, **options)
    assert bits(result.state) == bits(run_with_policy(step_fn, policy(), **options).state)
    return taken


def assert_refused(run_dir, location, message, error=ElasticRuntimeError):
    with pytest.raises(error, match=message):
        run_with_policy(
            lambda state, ctx: pytest.fail("a step ran"), policy(), run_dir=run_dir, checkpoint_dir=location
        )


def names(folder):
    return {entry.name for entry in folder.iterdir()}


def test_a_new_run_directory_continues_from_the_checkpoint_dir(tmp_path):
    location = tmp_path / "deep" / "down"
    assert run(tmp_path / "a", location, 4) == [0, 1, 2, 3]
    assert run(tmp_path / "b", location, 7) == [4, 5, 6]
    assert names(location) == {"4", "6", "7"}
    assert names(tmp_path / "b") == {"journal.jsonl", "lock", "status.json"}


def test_a_checkpoint_dir_on_another_file_system_sets_damage_aside_within_itself(tmp_path):
    memory = Path("/dev/shm")
    if not memory.is_dir() or memory.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir=memory) as location:
        run(tmp_path, location, 4)
        shutil.rmtree(Path(location, "4", "default"))
        assert run(tmp_path, location, 5, keep=2) == [2, 3, 4]
        assert names(Path(location)) == {"4", "5", DAMAGED}
        assert [name[:2] for name in names(Path(location, DAMAGED))] == ["4-"]


def test_a_checkpoint_dir_that_cannot_be_made_is_refused_before_any_step(tmp_path):
    (tmp_path / "file").touch()
    assert_refused(tmp_path, tmp_path / "file" / "steps", "cannot keep checkpoints in .*NotADirectoryError")


def test_a_location_needs_a_run_directory(tmp_path):
    assert_refused(None, tmp_path, "checkpoint_dir needs run_dir", ValueError)


def test_a_local_location_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert checkpoint_location("a/../b/") == checkpoint_location("~/b") == str(tmp_path.resolve() / "b")


@pytest.fixture(scope="module")
def server():
    with BucketServer() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment().items():
            patch.setenv(name, value)
        patch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
        pytest.importorskip("gcsfs")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def original(server, tmp_path_factory):
    """Returns the objects of a run that completed at step 4."""
    folder = tmp_path_factory.mktemp("original")
    assert run(folder, URL, 4) == [0, 1, 2, 3]
    return server.objects.copy()


@pytest.fixture
def bucket(server, original):
    """Holds the checkpoints of steps 2 and 4."""
    server.objects, server.hook = original.copy(), lambda verb, name: None
    return server


def top_level_names(bucket):
    return {name.split("/")[1] for name in bucket.objects if name.startswith("run/")}


def fail_from(bucket, is_first):
    """Refuses every write and delete from the first that `is_first` matches, as if the process had died there."""
    failed = threading.Event()

    def hook(verb, name):
        if verb != "read" and (failed.is_set() or is_first(verb, name)):
            failed.set()
            raise Refused(403, "cut off")

    bucket.hook = hook


@pytest.mark.cluster
class TestBucket:
    def test_a_url_loses_its_final_slash(self, server):
        assert [checkpoint_location(url) for url in (f"{URL}/", "gs://bucket")] == [URL, "gs://bucket"]

    @pytest.mark.parametrize("text", ["", "s3://bucket/a", "gs://", "gs:/bucket", f"{URL}*", f"{URL}/..", f"{URL}//a"])
    def test_a_bad_location_is_refused(self, text):
        with pytest.raises(ValueError, match="as gs://BUCKET/FOLDER"):
            checkpoint_location(text)

    def test_a_fork_is_made_from_one_location_into_another(self, bucket, tmp_path):
        catalog.fork(URL, 2, tmp_path, "gs://bucket/fork")
        assert run(tmp_path, "gs://bucket/fork", 4) == [2, 3]

    def test_the_lack_of_gcsfs_is_explained(self, tmp_path, monkeypatch):
        monkeypatch.setitem(sys.modules, "gcsfs", None)
        assert_refused(tmp_path, URL, "`gcs` extra", ValueError)

    def test_a_missing_bucket_is_refused_before_any_step(self, bucket, tmp_path):
        assert_refused(tmp_path, "gs://other/run", "cannot keep checkpoints in gs://other/run: FileNotFoundError")

    def test_a_bucket_that_is_read_only_is_refused_before_any_step(self, bucket, tmp_path):
        fail_from(bucket, lambda verb, name: True)
        assert_refused(tmp_path, URL, f"cannot keep checkpoints in {URL}: OSError: Forbidden")

    def test_a_new_run_directory_continues_and_retention_leaves_what_is_not_ours(self, bucket, tmp_path):
        others = dict.fromkeys(["run/1/a", "run/2.txt", "run/4-best/a", "run2/4/a"], b"mine")
        bucket.objects |= others
        assert run(tmp_path, URL, 7, keep=2) == [4, 5, 6]
        assert top_level_names(bucket) == {"6", "7", "1", "2.txt", "4-best"}
        assert others.items() <= bucket.objects.items()
        assert names(tmp_path) == {"journal.jsonl", "lock", "status.json"}
        assert run(tmp_path, URL, 7) == []

    def test_plain_orbax_opens_a_checkpoint(self, bucket):
        """Not with a CheckpointManager, which asks Google about the bucket."""
        fsspec_backend.fs(URL).invalidate_cache()  # it has listings from other tests
        with ocp.StandardCheckpointer() as checkpointer:
            tree = checkpointer.restore(f"{URL}/4/default")
        assert "run/4/commit_success.txt" in bucket.objects
        assert bits(tree) == bits(run_with_policy(step_fn, policy(), init_fn=init_fn, num_steps=4).state)

    @pytest.mark.parametrize("lost", [MANIFEST, "default/manifest.ocdbt"])
    def test_damage_is_set_aside_and_the_one_before_is_used(self, bucket, tmp_path, caplog, lost):
        del bucket.objects[f"run/4/{lost}"]
        damaged = sorted(content for name, content in bucket.objects.items() if name.startswith("run/4/"))
        assert run(tmp_path, URL, 4) == [2, 3]
        assert "the checkpoint of step 4 is damaged" in caplog.text
        assert sorted(content for name, content in bucket.objects.items() if f"{DAMAGED}/4-" in name) == damaged
        assert run(tmp_path, URL, 4) == []

    def test_if_none_can_be_read_the_run_stops_and_leaves_them(self, bucket, tmp_path):
        del bucket.objects[f"run/2/{MANIFEST}"], bucket.objects[f"run/4/{MANIFEST}"]
        before = bucket.objects.copy()
        assert_refused(tmp_path, URL, f"no checkpoint in {URL} can be read")
        assert bucket.objects == before

    @pytest.mark.parametrize(
        ("path", "event"), [(f"run/{UNFINISHED}/check", "transient"), (f"run/5/{MANIFEST}", "write_failed")]
    )
    def test_a_transient_error_is_left_to_the_policy(self, bucket, tmp_path, path, event):
        pending = [("write", path)]

        def hook(verb, name):
            if (verb, name) in pending:
                pending.clear()
                raise Refused(403, "rate limit exceeded")  # a status that gcsfs does not retry by itself

        bucket.hook = hook
        assert run(tmp_path, URL, 5) == [4]
        assert [line["event"] for line in journal(tmp_path) if "rate limit" in line.get("message", "")] == [event]
        assert top_level_names(bucket) == {"2", "4", "5"}

    def test_a_save_that_is_cut_off_at_any_request_leaves_a_whole_checkpoint_and_no_trace(
        self, bucket, original, tmp_path
    ):
        survivors = []
        for count in itertools.count():
            bucket.objects, requests = original.copy(), itertools.count()
            fail_from(
                bucket,
                lambda verb, name, at=count, seen=requests: UNFINISHED + "/check" not in name and next(seen) == at,
            )
            try:
                run(tmp_path / str(count), URL, 5, keep=2)
                break
            except ElasticRuntimeError as error:
                assert "cut off" in str(error)
            bucket.hook = lambda verb, name: None
            survivors.append(5 - len(run(tmp_path / str(count), URL, 5, keep=2)))
            assert top_level_names(bucket) - {"2"} == {"4", "5"}
        assert (survivors, set(survivors)) == (sorted(survivors), {4, 5})

    def test_a_first_save_that_is_cut_off_is_not_saved_progress(self, bucket, tmp_path):
        bucket.objects.clear()
        fail_from(bucket, lambda verb, name: name == f"run/1/{MANIFEST}")
        with pytest.raises(ElasticRuntimeError, match="cut off"):
            run(tmp_path, URL, 1)
        bucket.hook = lambda verb, name: None
        assert run(tmp_path, URL, 2) == [0, 1]
        assert top_level_names(bucket) == {"2"}

    def test_the_arrays_are_uploaded_once_and_never_copied(self, bucket, tmp_path):
        written = []
        bucket.hook = lambda verb, name: verb == "write" and written.append(name)
        run(tmp_path, URL, 5)
        assert {name for name in written if "/d/" in name} == {
            name for name in bucket.objects if "run/5/" in name and "/d/" in name
        }

    def test_a_save_that_is_tried_again_does_not_risk_the_one_that_is_there(self, bucket, tmp_path):
        refused = []

        def hook(verb, name):
            assert not (refused and verb != "read" and name.startswith("run/5/")), "the checkpoint was touched again"
            if (verb, name) == ("delete", f"run/{UNFINISHED}/5") and not refused:
                refused.append(name)
                raise Refused(403, "rate limit exceeded")

        bucket.hook = hook
        assert (run(tmp_path, URL, 5, keep=1), len(refused), top_level_names(bucket)) == ([4], 1, {"5"})

    def test_someone_elses_directory_with_a_checkpoints_name_is_set_aside(self, bucket, tmp_path):
        def step(state, ctx):
            bucket.objects["run/5/notes"] = b"mine"
            return step_fn(state, ctx)

        result = run_with_policy(step, policy(), init_fn=init_fn, num_steps=5, run_dir=tmp_path, checkpoint_dir=URL)
        assert [name.split("/")[1] for name, content in bucket.objects.items() if content == b"mine"] == [DAMAGED]
        assert bits(load_checkpoint(tmp_path)) == bits(result.state)

    def test_a_write_that_hangs_neither_blocks_nor_spoils_the_next_of_its_step(self, bucket, tmp_path):
        hanging, released = threading.Event(), threading.Event()

        def hook(verb, name):
            if verb == "write" and name.endswith("/manifest.ocdbt") and not hanging.is_set():
                hanging.set()
                released.wait(60)

        class Release(Listener):
            def on_checkpoint(self, step, path):
                released.set()

        bucket.hook = hook
        options = {"init_fn": init_fn, "num_steps": 5, "run_dir": tmp_path, "checkpoint_dir": URL}
        result = run_with_policy(step_fn, quick(timeouts={"save": "5s"}), listeners=[Release()], **options)
        assert (hanging.is_set(), bits(load_checkpoint(URL))) == (True, bits(result.state))

    def test_a_run_is_listed_forked_and_rewound(self, bucket, tmp_path):
        run(tmp_path / "a", URL, 5)
        assert [row["step"] for row in json.loads(command("list", tmp_path / "a", "--json"))] == [2, 4, 5]
        command("fork", URL, tmp_path / "b", "--step", 4)
        assert run(tmp_path / "b", None, 5) == [4]
        command("rewind", tmp_path / "a", 2)
        assert run(tmp_path / "a", URL, 4) == [2, 3]


def command(*words):
    result = CliRunner().invoke(main, ["checkpoints", *map(str, words)])
    assert result.exit_code == 0, result.output
    return result.stdout
