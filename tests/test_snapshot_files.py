import numpy as np
import pytest

from elastic_fsm.checkpoint.shared_memory import ShardedHostArray
from elastic_fsm.rpc.process_messages import FileInfo
from elastic_fsm.supervisor.snapshots import CommittedSnapshot, ShardFile

WHOLE = np.arange(24).reshape(6, 4)
ROWS_0_TO_4 = ShardedHostArray((6, 4), WHOLE.dtype, {((row, row + 2), (0, 4)): WHOLE[row : row + 2] for row in (0, 2)})


def test_a_sharded_array_gives_a_part_that_spans_its_shards():
    assert np.array_equal(ROWS_0_TO_4[slice(1, 4), slice(2, None)], WHOLE[1:4, 2:])


def test_a_sharded_array_never_makes_up_a_missing_part():
    with pytest.raises(RuntimeError, match="holds 16 of the 24"):
        ROWS_0_TO_4[()]


def test_a_reader_gets_its_own_slices_files_and_only_what_they_lack():
    held = [("rx", 0), ("x", 1), ("ry", 1), ("y", 0), ("r", 2)]
    files = [ShardFile(FileInfo(f"{name} on {index}", 1, frozenset(name)), "host", index) for name, index in held]
    snapshot = CommittedSnapshot(1, (), frozenset("rxy"), files)
    assert [file.info.name for file in snapshot.files_for(1)] == ["ry on 1", "x on 1"]
    assert [file.info.name for file in snapshot.files_for(5)] == ["rx on 0", "ry on 1"]
