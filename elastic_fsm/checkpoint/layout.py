"""Records how each array of the state is sharded, in a form that can be applied to a mesh of another size.

The field names of `CustomMesh`, `Placement` and `Layout` are keys in a checkpoint's manifest.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

SMALL_ARRAY_BYTES = 1024

logger = logging.getLogger("elastic_fsm")


class IndivisibleError(ValueError):
    """An array cannot be sharded over a mesh. The message continues a sentence that begins with the array's path."""


@dataclass(frozen=True)
class CustomMesh:
    """Describes a mesh that the user's code built for itself, in place of `ctx.mesh`. It cannot be resized."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    types: tuple[str, ...]
    places: tuple[int, ...]  # each device's index in `ctx.devices`
    out_of: int  # the length of `ctx.devices`

    @classmethod
    def of(cls, mesh: Mesh, devices: Sequence[Any]) -> "CustomMesh":
        place = {device: index for index, device in enumerate(devices)}
        if not place.keys() >= set(mesh.devices.flat):
            raise ValueError("the state lies on devices of inactive slices; place it on ctx.mesh")
        places = tuple(place[device] for device in mesh.devices.flat)
        types = tuple(kind.name for kind in mesh.axis_types)
        return cls(mesh.axis_names, mesh.devices.shape, types, places, len(devices))

    def on(self, devices: Sequence[Any]) -> Mesh:
        """Rebuilds the mesh on these devices, which must be as many as before."""
        if len(devices) != self.out_of:
            raise IndivisibleError("lies on a mesh of the job's own, which only a `mesh=` builder can resize")
        grid = np.array([devices[place] for place in self.places], dtype=object).reshape(self.shape)
        return Mesh(grid, self.names, axis_types=tuple(AxisType[name] for name in self.types))


@dataclass(frozen=True)
class ActiveMesh:
    """An attempt's mesh, with all the devices of its slices. A `mesh=` builder may have left some of them out."""

    mesh: Mesh
    devices: Sequence[Any]


@dataclass(frozen=True)
class Placement:
    """One array's shape and sharding, without any actual devices."""

    shape: tuple[int, ...]
    spec: tuple[Any, ...] = ()
    memory_kind: str | None = None  # None for the devices' default
    own_mesh: CustomMesh | None = None  # None for `ctx.mesh`

    def sharding(self, active_mesh: ActiveMesh) -> NamedSharding:
        """Returns the array's sharding on this mesh, or raises `IndivisibleError`."""
        mesh = self.own_mesh.on(active_mesh.devices) if self.own_mesh else active_mesh.mesh
        return checked(mesh, PartitionSpec(*self.spec), self.shape, self.memory_kind)


def checked(mesh: Mesh, spec: Any, shape: tuple[int, ...], memory_kind: str | None) -> NamedSharding:
    """Builds the sharding. Raises `IndivisibleError` if it does not divide `shape` evenly."""
    for length, entry in zip(shape, spec, strict=False):
        axes = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        if missing := set(axes) - set(mesh.axis_names):
            raise IndivisibleError(f"is sharded over {sorted(missing)}, but the mesh has the axes {mesh.axis_names}")
        if length % (parts := math.prod(mesh.shape[axis] for axis in axes)):
            raise IndivisibleError(f"has a dimension of {length}, which cannot be split in {parts}")
    return NamedSharding(mesh, spec, memory_kind=memory_kind)


@dataclass(frozen=True)
class Layout:
    """Each JAX array's placement, by path, at the largest size that the run has had: `devices` devices.

    Placements seen on a smaller mesh do not replace these, because jit drops an axis of size 1 from the specs of its
    results. The array would then stay replicated after the job grows again.
    """

    devices: int = 0
    placements: dict[str, Placement] = field(default_factory=dict)

    def seen(self, paths: Sequence[str], leaves: Sequence[Any], active_mesh: ActiveMesh) -> "Layout":
        """Returns the layout, updated with the shardings that these leaves have on this mesh."""
        arrays: dict[str, Any] = {
            path: leaf for path, leaf in zip(paths, leaves, strict=True) if isinstance(leaf, jax.Array)
        }
        meshes: set[Any] = {leaf.sharding.mesh for leaf in arrays.values() if _has_spec(leaf)}
        own = {mesh: CustomMesh.of(mesh, active_mesh.devices) for mesh in meshes if mesh != active_mesh.mesh}
        # An array with no PartitionSpec is restored replicated, on the mesh that the other arrays use.
        home = None if active_mesh.mesh in meshes else next(iter(own.values()), None)
        default_memory = active_mesh.devices[0].default_memory().kind
        placements = {}
        for path, leaf in arrays.items():
            sharding = leaf.sharding
            known = self.placements.get(path)
            memory_kind = None if sharding.memory_kind == default_memory else sharding.memory_kind
            if _has_spec(leaf):
                now = Placement(leaf.shape, tuple(sharding.spec), memory_kind, own.get(sharding.mesh))
            else:
                now = Placement(leaf.shape, (), memory_kind, home)
                if known != now and not sharding.is_fully_replicated:
                    logger.warning("%s has no PartitionSpec, so a restore replicates it; pass shardings=", path)
            placements[path] = known if known and self._keeps_placement(known, now, leaf, active_mesh) else now
        return Layout(max(self.devices, len(active_mesh.devices)), placements)

    def _keeps_placement(self, known: Placement, now: Placement, leaf: jax.Array, active_mesh: ActiveMesh) -> bool:
        """Whether the recorded placement `known` is still right for a leaf that is placed as `now`."""
        if (known.shape, known.memory_kind, known.own_mesh) != (now.shape, now.memory_kind, now.own_mesh):
            return False
        if known == now or len(active_mesh.devices) < self.devices:
            return True
        try:
            return bool(known.sharding(active_mesh).is_equivalent_to(leaf.sharding, leaf.ndim))
        except IndivisibleError:
            return False

    def to_json(self) -> dict[str, Any]:
        placements = {
            path: vars(placement) | {"own_mesh": placement.own_mesh and vars(placement.own_mesh)}
            for path, placement in self.placements.items()
        }
        return {"devices": self.devices, "placements": placements}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Layout":
        placements = {}
        for path, fields in data["placements"].items():
            own_mesh = fields["own_mesh"] and CustomMesh(**_tuples(fields["own_mesh"]))
            placements[path] = Placement(**_tuples(fields) | {"own_mesh": own_mesh})
        return cls(data["devices"], placements)


def may_differ(leaf: Any) -> bool:
    """Whether this is a JAX array whose value must be saved separately for each process.

    That includes small replicated arrays, because JAX reports some as replicated although they differ: for example, a
    PRNG key that was folded with the process index.
    """
    if not isinstance(leaf, jax.Array) or jax.process_count() == 1:
        return False
    return leaf.is_fully_addressable or (leaf.is_fully_replicated and leaf.nbytes <= SMALL_ARRAY_BYTES)


def _has_spec(leaf: jax.Array) -> bool:
    return isinstance(leaf.sharding, NamedSharding) and (jax.process_count() == 1 or not leaf.is_fully_addressable)


def _tuples(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _tuples(value) for key, value in data.items()}
    return tuple(map(_tuples, data)) if isinstance(data, list) else data
