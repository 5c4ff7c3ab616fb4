"""`elastic-fsm checkpoints`."""

import contextlib
import json
import logging
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from click.testing import CliRunner
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import EVERYWHERE, bits, init_fn, journal, lost_slice, quick, step_fn

from elastic_fsm import ElasticRuntimeError, load_checkpoint, run_with_policy
from elastic_fsm.checkpoint.catalog import rewind
from elastic_fsm.checkpoint.manifest import decode
from elastic_fsm.cli import main

POLICY = quick(checkpoint={"every": "2 steps", "keep": 4, "keep_every": "4 steps"})


def command(*words, code=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stderr if code else result.stdout


def listed(run_dir):
    return json.loads(command("checkpoints", "list", run_dir, "--json"))


def run(run_dir, num_steps, init=init_fn, step=step_fn, policy=POLICY, **options):
    """Returns the final state, and the steps that this call ran."""
    taken = []

    def counted(state, ctx):
        taken.append(ctx.step)
        return step(state, ctx)

    return run_with_policy(counted, policy, init_fn=init, num_steps=num_steps, run_dir=run_dir, **options).state, taken


@pytest.fixture
def run_dir(tmp_path):
    run(tmp_path / "run", 6)
    return tmp_path / "run"


def test_list_has_a_row_for_each_checkpoint(run_dir):
    (run_dir / "checkpoints/2/elastic_fsm.json").write_text("{")
    rows = [(row["step"], row["bytes"], row["permanent"], row["damaged"]) for row in listed(run_dir)]
    assert rows == [(2, None, False, True), (4, 200, True, False), (6, 200, False, False)]
    lines = command("checkpoints", "list", run_dir).splitlines()
    assert (len(lines), "damaged" in lines[1], "kept for good" in lines[2]) == (4, True, True)


def test_rewind_sets_newer_checkpoints_aside_and_the_next_launch_continues_from_there(run_dir, caplog):
    command("checkpoints", "rewind", run_dir, 2)
    assert sorted(folder.name[0] for folder in (run_dir / "rewound").iterdir()) == ["4", "6"]
    assert bits(load_checkpoint(next(run_dir.glob("rewound/6-*")))) == bits(run(None, 6)[0])
    state, taken = run(run_dir, 6)
    assert (taken, bits(state)) == ([2, 3, 4, 5], bits(run(None, 6)[0]))
    assert "WARNING" not in caplog.text
    assert "verified" in command("report", run_dir, "--verify")


def delete_newer(run_dir):
    for step in (4, 6):
        shutil.rmtree(run_dir / f"checkpoints/{step}")


@pytest.mark.parametrize("go_back", [delete_newer, lambda run_dir: command("checkpoints", "rewind", run_dir, 2)])
def test_after_going_back_progress_counts_from_the_step_restored(run_dir, go_back):
    """C10"""
    go_back(run_dir)
    failed = set()

    def step(state, ctx):
        if ctx.step not in failed:
            failed.add(ctx.step)
            raise lost_slice()
        return step_fn(state, ctx)

    run(run_dir, 6, step=step, policy=quick(snapshot={"every": "1 step"}, retries={"max": 2}))
    assert journal(run_dir)[-1]["budget"]["total_retries"] == 4


HOLD_THE_LOCK = """
import pathlib, sys
from elastic_fsm.runtime.lock import lock_run_dir
with lock_run_dir(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("has_ended", [True, False])
@pytest.mark.parametrize("use", [lambda path: rewind(path, 2), lambda path: run(path, 7)], ids=["rewind", "run"])
def test_only_a_run_that_has_ended_is_waited_for(run_dir, use, has_ended):
    class ExitOnceWaitedFor(logging.Handler):
        def emit(self, record):
            if "waiting up to" in record.getMessage():
                holder.stdin.close()

    if not has_ended:
        path = run_dir / "journal.jsonl"
        path.write_text(path.read_text().splitlines(keepends=True)[0])
    words, logger = [sys.executable, "-c", HOLD_THE_LOCK, run_dir], logging.getLogger("elastic_fsm")
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        logger.addHandler(handler := ExitOnceWaitedFor())
        try:
            with contextlib.nullcontext() if has_ended else pytest.raises(ElasticRuntimeError, match="is locked"):
                use(run_dir)
        finally:
            logger.removeHandler(handler)
        assert holder.stdin.closed == has_ended


def test_a_live_run_can_be_listed_and_forked_but_not_rewound(run_dir, tmp_path):
    def step(state, ctx):
        assert len(listed(run_dir)) == 3
        command("checkpoints", "fork", run_dir, tmp_path / "fork")
        assert "is locked" in command("checkpoints", "rewind", run_dir, 2, code=1)
        return state

    assert run(run_dir, 7, step=step)[1] == [6]


def test_a_fork_goes_on_by_itself(run_dir, tmp_path):
    command("checkpoints", "fork", run_dir, tmp_path / "fork", "--step", 4)
    assert [row["step"] for row in listed(run_dir)] == [2, 4, 6]
    shutil.rmtree(run_dir)
    state, taken = run(tmp_path / "fork", 7)
    assert (taken, bits(state)) == ([4, 5, 6], bits(run(None, 7)[0]))


def test_a_checkpoint_that_was_set_aside_can_be_forked(run_dir, tmp_path):
    command("checkpoints", "rewind", run_dir, 4)
    command("checkpoints", "fork", next(run_dir.glob("rewound/6-*")), tmp_path / "fork")
    assert run(tmp_path / "fork", 7)[1] == [6]


@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_checkpoint_is_not_forked(run_dir, tmp_path, version):
    source = run_dir if version == 2 else shutil.copytree(Path(__file__).parent / "data/run_v1", tmp_path / "old")
    manifest = max(source.glob("checkpoints/*/elastic_fsm.json"))
    described = decode(manifest.read_bytes(), "")
    entry = [entry for entry in described["leaves"] if "value" not in entry][-1]
    entry |= {"crc32s": [0] * len(entry["crc32s"])} if version == 2 else {"crc32": 0}
    described["crc32"] = zlib.crc32(json.dumps(described, sort_keys=True).encode())
    manifest.write_text(json.dumps(described))
    output = command("checkpoints", "fork", source, tmp_path / "fork", code=1)
    assert (f"{entry['path']} does not match its checksum" in output, listed(tmp_path / "fork")) == (True, [])


def test_a_fork_and_an_import_can_be_put_in_a_checkpoint_dir(run_dir, tmp_path):
    plain_orbax(tmp_path / "orbax", 6, state=load_checkpoint(run_dir))
    for verb, source in [("fork", run_dir), ("import", tmp_path / "orbax")]:
        command("checkpoints", verb, source, tmp_path / verb, "--checkpoint-dir", tmp_path / "far" / verb)
        state, taken = run(tmp_path / verb, 7, checkpoint_dir=tmp_path / "far" / verb)
        assert (taken, bits(state)) == ([6], bits(run(None, 7)[0]))


@pytest.mark.parametrize("location", ["empty", "run/checkpoints"])
def test_a_launch_does_not_pass_over_a_fork_for_its_checkpoint_dir(run_dir, tmp_path, location):
    command("checkpoints", "fork", run_dir, tmp_path / "fork", "--step", 2)
    with pytest.raises(ElasticRuntimeError, match=r"lacks this run's checkpoint, .*fork/checkpoints/2"):
        run(tmp_path / "fork", 7, checkpoint_dir=tmp_path / location)
    assert run(tmp_path / "fork", 3)[1] == [2]


@pytest.mark.parametrize("wrong", [None, "typo"])
def test_a_launch_with_the_wrong_checkpoint_dir_is_told_the_right_one(tmp_path, wrong):
    run(tmp_path / "run", 2, checkpoint_dir=tmp_path / "far")
    for _ in range(2):
        with pytest.raises(ElasticRuntimeError, match=f"last ran with the checkpoint_dir {tmp_path}/far"):
            run(tmp_path / "run", 4, checkpoint_dir=wrong and tmp_path / wrong)
    assert [row["step"] for row in listed(tmp_path / "run")] == [2]


def test_a_run_follows_its_checkpoints_when_they_are_moved(run_dir, tmp_path):
    shutil.copytree(run_dir / "checkpoints", tmp_path / "far")
    assert run(run_dir, 7, checkpoint_dir=tmp_path / "far")[1] == [6]
    (tmp_path / "far").rename(tmp_path / "farther")
    assert run(run_dir, 8, checkpoint_dir=tmp_path / "farther")[1] == [7]
    assert listed(run_dir)[-1]["path"] == f"{tmp_path}/farther/8"


def test_loading_a_plain_orbax_checkpoint_points_to_import(tmp_path):
    plain_orbax(tmp_path, 3, state={"w": np.ones(2)})
    for path in (tmp_path, tmp_path / "3"):
        with pytest.raises(ElasticRuntimeError, match="checkpoints import"):
            load_checkpoint(path)


def test_a_run_of_format_version_1_is_listed_and_forked(tmp_path):
    source = Path(__file__).parent / "data/run_v1"
    command("checkpoints", "fork", source, tmp_path / "fork")
    assert [(row["step"], row["damaged"]) for row in listed(tmp_path / "fork")] == [(2, False)]
    assert bits(load_checkpoint(tmp_path / "fork")) == bits(load_checkpoint(source))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["list", "nowhere"], "does not exist"),
        (["list", "run/lock"], "is a file"),
        (["list", "run/checkpoints/2"], "is one checkpoint"),
        (["fork", "run", "run/checkpoints/99"], "would pass for one of"),
        (["fork", "run", "new", "--checkpoint-dir", "run/checkpoints"], "holds checkpoints already"),
        (["rewind", "run", "3"], "has no checkpoint of step 3; its newest are 2, 4, 6"),
        (["rewind", "nowhere", "2"], "is not a run directory"),
        (["fork", "run", "run"], "holds a run already"),
        (["fork", "run", "run/lock/new"], "cannot use"),
        (["import", "run/lock", "new"], "there is no Orbax checkpoint"),
        (["import", "run/checkpoints", "new", "--step", "3"], "has no step 3"),
        (["import", "run/checkpoints", "new", "--item", "state"], "has the items default"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_nothing(run_dir, monkeypatch, words, message):
    monkeypatch.chdir(run_dir.parent)
    before = sorted(run_dir.parent.rglob("*"))
    assert message in command("checkpoints", *words, code=1)
    assert sorted(run_dir.parent.rglob("*")) == before


def trainer_state(seed, sharding):
    params = {
        "w": jax.device_put(jax.random.normal(jax.random.key(seed), (16, 8)), sharding),
        "b": jnp.ones(3, "bfloat16") * seed,
    }
    return {"params": params, "adam": optax.adam(0.1).init(params), "key": jax.random.key(seed), "step": seed}


def trainer_init(ctx):
    return trainer_state(0, NamedSharding(ctx.mesh, EVERYWHERE))


def unchanged(state, ctx):
    return state


def plain_orbax(folder, step, handler=None, **items):
    handlers = dict.fromkeys(items, handler) if handler else None
    with ocp.CheckpointManager(folder, item_handlers=handlers) as manager:
        manager.save(step, args=ocp.args.Composite(**{name: ocp.args.PyTreeSave(tree) for name, tree in items.items()}))


@pytest.mark.parametrize("options", [{}, {"use_zarr3": True}, {"use_ocdbt": False}], ids=str)
def test_an_imported_checkpoint_continues_with_init_fns_classes_and_placement(tmp_path, options):
    theirs = trainer_state(5, NamedSharding(Mesh(np.array(jax.devices()[:4]), ("x",)), PartitionSpec(None, "x")))
    plain_orbax(tmp_path / "orbax", 100, ocp.PyTreeCheckpointHandler(**options), state=theirs)
    command("checkpoints", "import", tmp_path / "orbax", tmp_path / "run")
    for num_steps in (101, 102):
        state, taken = run(tmp_path / "run", num_steps, trainer_init, unchanged)
        assert (taken, bits(state), jax.tree.structure(state)) == (
            [num_steps - 1],
            bits(theirs),
            jax.tree.structure(theirs),
        )
        assert (state["params"]["w"].sharding.spec, state["key"].dtype) == (EVERYWHERE, theirs["key"].dtype)


def test_an_import_chooses_a_step_and_an_item(tmp_path):
    for step in (5, 9):
        plain_orbax(tmp_path / "orbax", step, state={"w": np.full(2, step)}, other={"x": np.ones(1)})
    assert "has the items other, state" in command(
        "checkpoints", "import", tmp_path / "orbax", tmp_path / "run", code=1
    )
    command("checkpoints", "import", tmp_path / "orbax", tmp_path / "run", "--step", 5, "--item", "state")
    assert load_checkpoint(tmp_path / "run", 5)["w"].tolist() == [5, 5]


def test_the_first_launch_lists_the_imported_leaves_that_do_not_fit(tmp_path):
    plain_orbax(tmp_path / "orbax", 3, state={"weights": np.zeros(8, "f4"), "extra": np.ones(1)})
    command("checkpoints", "import", tmp_path / "orbax", tmp_path / "run")
    with pytest.raises(
        ElasticRuntimeError, match=r"(?s)\['weights'\] is float32\[8\].*\['key'\] is absent.*\['extra'\]"
    ):
        run(tmp_path / "run", 5)


@pytest.mark.parametrize("form", [lambda state: state, nnx.to_pure_dict], ids=["state", "pure dict"])
def test_an_imported_nnx_model_fits_the_module(tmp_path, form):
    def model(seed):
        return nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(seed + layer)) for layer in range(12)))

    plain_orbax(tmp_path / "orbax", 1, state=form(nnx.state(model(50))))
    command("checkpoints", "import", tmp_path / "orbax", tmp_path / "run")
    restored, _ = run(tmp_path / "run", 2, lambda ctx: model(0), unchanged)
    assert [bits(layer) for layer in restored.layers] == [bits(layer) for layer in model(50).layers]


def test_an_orbax_checkpoint_with_a_chunk_missing_is_not_imported_as_zeros(tmp_path):
    plain_orbax(tmp_path / "orbax", 1, ocp.PyTreeCheckpointHandler(use_ocdbt=False), state={"w": np.ones(4)})
    (tmp_path / "orbax/1/state/w/0").unlink()
    assert "cannot read the checkpoint" in command(
        "checkpoints", "import", tmp_path / "orbax", tmp_path / "run", code=1
    )
    assert not (tmp_path / "run/checkpoints").exists()
