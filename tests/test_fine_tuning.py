"""Runs the files and the commands of docs/fine-tuning.md, as they stand on the page."""

import re
from pathlib import Path

import numpy as np
import pytest
from commands import command_json
from supervision import shell
from support import rows_taken

PAGE = (Path(__file__).parents[1] / "docs/fine-tuning.md").read_text()
FILES = dict(re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
PREPARE, RUN, EXPORT, IMPORT = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)

pytestmark = pytest.mark.long


def edit_script(folder, old, new):
    text = (folder / "finetune.py").read_text()
    assert text.count(old) == 1
    (folder / "finetune.py").write_text(text.replace(old, new))


def val_loss(folder, weights):
    params, task = np.load(folder / weights), np.load(folder / "task.npz")
    return np.mean((np.tanh(task["val_x"] @ params["hidden"]) @ params["head"] - task["val_y"]) ** 2)


def scores(run_dir):
    return {row["step"]: row["scores"]["val_loss"] for row in command_json("checkpoints", "list", run_dir)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """After the page's supervised run."""
    folder = tmp_path_factory.mktemp("fine-tuning")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    shell(folder, PREPARE + RUN)
    return folder


def test_the_best_checkpoint_is_kept_and_exported(folder):
    assert rows_taken(folder / "runs/tuned") == ["start", "run", "finish", "complete"]
    kept = scores(folder / "runs/tuned")
    best, *newest = kept
    assert newest == [275, 300]
    assert kept[best] < min(kept[275], kept[300])
    assert shell(folder, EXPORT) == f"step {best}: val_loss {kept[best]:.4f}\n"
    assert val_loss(folder, "tuned.npz") == pytest.approx(kept[best], rel=1e-4)
    assert kept[best] < val_loss(folder, "base.npz") / 2


def test_imported_weights_give_the_same_result_on_another_number_of_devices(folder, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    edit_script(tmp_path, 'run_dir="runs/tuned"', 'run_dir="runs/imported", allow_new_leaves=True')
    edit_script(tmp_path, "if ctx.restoring:", "if True:")
    shell(tmp_path, f"{PREPARE}{IMPORT}rm base.npz\npython finetune.py")
    assert scores(tmp_path / "runs/imported") == pytest.approx(scores(folder / "runs/tuned"), rel=1e-3)


def test_a_restart_does_not_need_the_pretrained_file(folder, tmp_path):
    shell(tmp_path, f"cp -r {folder}/. . && rm base.npz")
    edit_script(tmp_path, "num_steps=300", "num_steps=325")
    shell(tmp_path, "python finetune.py")
    assert list(scores(tmp_path / "runs/tuned"))[-2:] == [300, 325]
