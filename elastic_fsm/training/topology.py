"""Groups the devices into slices, and builds the mesh over the active slices."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.sharding import AxisType, Mesh

from elastic_fsm.training.job import require_count

AXES = ("slice", "device")


def group_devices(devices: Sequence[Any], count: int | None) -> dict[int, list[Any]]:
    """Splits the devices evenly into `count` slices. Without a count, groups them by their `slice_index`."""
    groups: dict[int, list[Any]] = {}
    if count is not None:
        require_count("slices", count, minimum=1)
        if len(devices) % count:
            raise ValueError(
                f"cannot split {len(devices)} device(s) evenly into {count} slices; for more CPU devices, "
                f"set JAX_NUM_CPU_DEVICES={2 * count} before JAX starts"
            )
    for place, device in enumerate(devices):
        index = getattr(device, "slice_index", 0) if count is None else place * count // len(devices)
        groups.setdefault(index, []).append(device)
    return dict(sorted(groups.items()))


class Topology:
    """The devices of each slice, with the user's `mesh=` builder if there is one."""

    def __init__(self, slices: dict[int, list[Any]], builder: Callable[[Any], Mesh] | None, total: int = 0) -> None:
        """`total` is the job's number of slices, for a supervised worker, which sees only the active ones."""
        if len(sizes := {len(devices) for devices in slices.values()}) > 1:
            raise ValueError(f"slices must be of one size, but these have {sorted(sizes)} devices; pass slices=")
        self.slices = slices
        self.total = total or len(slices)
        self._builder = builder

    def devices(self, indices: Iterable[int]) -> list[Any]:
        """Returns the devices of these slices, in order."""
        return [device for index in indices for device in self.slices[index]]

    def mesh(self, indices: Sequence[int]) -> Mesh:
        """Builds the mesh over these slices. The default has the axes `slice` and `device`."""
        grid = np.array(self.devices(indices), dtype=object).reshape(len(indices), -1)
        if self._builder is None:
            return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))
        mesh = self._builder(grid)
        if not isinstance(mesh, Mesh):
            raise TypeError(f"the mesh builder must return a jax.sharding.Mesh, not {type(mesh).__name__}")
        if not set(mesh.devices.flat) <= set(grid.flat):
            raise ValueError("the mesh builder used devices of inactive slices; build from the array it is given")
        return mesh
