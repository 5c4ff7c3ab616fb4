"""The listeners that write CSV and TensorBoard files. A new listener on the same path stands for a new process."""

import csv
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import init_fn, lost_slice, quick, step_fn
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

from elastic_fsm import run_with_policy
from elastic_fsm.listeners import CsvListener, TensorBoardListener, csv_file


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, strict=True))


def read_csv(path, name):
    return [(int(row["step"]), float(row[name])) for row in rows(path) if row[name] != ""]


def read_tensorboard(path, name):
    """With both of TensorBoard's readers: the one that scripts use, and its server's."""
    scalars = [(each.step, each.value) for each in event_accumulator.EventAccumulator(str(path)).Reload().Scalars(name)]
    tensors = plugin_event_accumulator.EventAccumulator(str(path)).Reload().Tensors(name)
    assert [(each.step, make_ndarray(each.tensor_proto).item()) for each in tensors] == scalars
    return scalars


both = pytest.mark.parametrize(("kind", "read"), [(CsvListener, read_csv), (TensorBoardListener, read_tensorboard)])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "metrics"


def log(listener, steps, attempt=1):
    for step in steps:
        listener.on_log(step, attempt, {"loss": attempt})


@both
def test_each_step_of_a_run_with_a_rollback_stands_once(kind, read, path):
    def step(state, ctx):
        ctx.log(loss=jnp.float32(ctx.attempt))
        if ctx.step % 3 == 2:
            ctx.log(val_loss=-0.5)
        if (ctx.attempt, ctx.step) == (1, 7):
            raise lost_slice()
        return step_fn(state, ctx)

    run_with_policy(step, quick(snapshot={"every": "4 steps"}), init_fn=init_fn, num_steps=9, listeners=[kind(path)])
    assert [step for step, _ in read(path, "loss")] == list(range(9))
    assert read(path, "loss")[4:] == [(step, 2) for step in range(4, 9)]
    assert read(path, "val_loss") == [(2, -0.5), (5, -0.5), (8, -0.5)]


@both
@pytest.mark.parametrize("is_announced", [True, False])
def test_a_new_process_takes_back_the_old_ones_steps(kind, read, is_announced, path):
    log(kind(path), range(6))
    listener = kind(path)
    if is_announced:
        listener.on_rollback(2)
        assert read(path, "loss") == [(0, 1), (1, 1)]
    log(listener, [2, 3], attempt=2)
    assert read(path, "loss") == [(0, 1), (1, 1), (2, 2), (3, 2)]


@both
@pytest.mark.parametrize("lost_bytes", [1, 2, 5])
def test_a_write_that_a_kill_cut_short_is_dropped(kind, read, lost_bytes, path):
    log(kind(path), range(3))
    [file] = path.iterdir() if path.is_dir() else [path]
    file.write_bytes(file.read_bytes()[:-lost_bytes])
    log(kind(path), [3], attempt=2)
    assert read(path, "loss") == [(0, 1), (1, 1), (3, 2)]


@both
def test_the_newer_of_a_steps_two_values_stands(kind, read, path):
    listener = kind(path)
    log(listener, [0])
    listener.on_log(1, 1, {"loss": 5, "rate": 2})
    listener.on_log(1, 1, {"loss": 6})
    listener.on_checkpoint(2, "")
    assert (read(path, "loss"), read(path, "rate")) == ([(0, 1), (1, 6)], [(1, 2)])


@both
def test_nested_values_get_a_name_each_and_arrays_are_left_out(kind, read, path, caplog):
    listener = kind(path)
    for step in range(2):
        listener.on_log(step, 1, {"eval": {"loss": np.ones(1, jnp.bfloat16)}, "image": np.ones((2, 2)), "note": "hi"})
    assert read(path, "eval/loss") == [(0, 1), (1, 1)]
    assert caplog.text.count("leaves out 'image'") == 1


@pytest.mark.parametrize("kind", [CsvListener, TensorBoardListener])
def test_only_process_0_touches_a_file(kind, path, monkeypatch):
    listener = kind(path)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    listener.on_rollback(0)
    log(listener, [0])
    listener.on_checkpoint(1, "")
    assert not path.parent.exists()


def test_text_is_no_formula_in_a_spreadsheet(path):
    CsvListener(path).on_log(0, 1, {"=name": "=1+1", "b": "\t@SUM(A1)", "c": "-x", "d": -1.5, "e": "naïve", "step": 9})
    assert rows(path) == [
        {"step": "0", "attempt": "1", "'=name": "'=1+1", "b": "'\t@SUM(A1)", "c": "'-x", "d": "-1.5", "e": "naïve"}
        | {"logged/step": "9"}
    ]


def test_text_that_looks_like_rows_survives_a_cut_a_rollback_and_a_new_column(path):
    text = 'a "sample",\r\n0,1,x\n99,1,y'
    listener = CsvListener(path)
    for step in range(4):
        listener.on_log(step, 1, {"sample": text})
    path.write_bytes(path.read_bytes()[:-9])
    CsvListener(path).on_log(2, 2, {"late": 1})
    kept = text.replace("\r", "")
    assert [list(row.values()) for row in rows(path)] == [
        ["0", "1", kept, ""],
        ["1", "1", kept, ""],
        ["2", "2", "", "1"],
    ]


@pytest.mark.parametrize("block_bytes", [2, 3, 7])
def test_rows_are_found_across_the_blocks_that_are_read(block_bytes, path, monkeypatch):
    monkeypatch.setattr(csv_file, "_BLOCK_BYTES", block_bytes)
    listener = CsvListener(path)
    log(listener, range(12))
    for step in reversed(range(12)):
        listener.on_rollback(step)
        assert [int(row["step"]) for row in rows(path)] == list(range(step))


def test_steps_and_rollbacks_do_not_rewrite_the_file(path):
    listener = CsvListener(path)
    log(listener, range(5))
    with path.open("rb") as first:
        listener.on_rollback(3)
        log(CsvListener(path), range(3, 9), attempt=2)
        assert first.read() == path.read_bytes()


def test_a_new_name_at_every_step_stops_adding_columns(path, monkeypatch, caplog):
    monkeypatch.setattr(csv_file, "MAX_REWRITES", 3)
    listener = CsvListener(path)
    for step in range(6):
        listener.on_log(step, 1, {"loss": 1, f"at_{step}": 1})
    assert list(rows(path)[-1]) == ["step", "attempt", "loss", "at_0", "at_1", "at_2"]
    assert len(rows(path)) == 6
    assert caplog.text.count("leaves out any more new names") == 1


def test_somebody_elses_file_is_left_alone(tmp_path):
    (file := tmp_path / "data.csv").write_text("name,age\n")
    with pytest.raises(ValueError, match="not written by CsvListener"):
        log(CsvListener(file), [0])
    assert file.read_text() == "name,age\n"


def test_a_missing_tensorboard_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ImportError, match="`tensorboard` extra"):
        TensorBoardListener(path)
