"""Works out a state's shardings on a new mesh, and which numbers of slices the state cannot be sharded over."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from elastic_fsm.checkpoint.layout import ActiveMesh, IndivisibleError, Layout, Placement, checked
from elastic_fsm.checkpoint.tree_structure import flatten
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.errors import ElasticRuntimeError

MAX_LEAVES_NAMED = 5

logger = logging.getLogger("elastic_fsm")


class MeshSource(Protocol):
    """The job's slices, and a way to build the mesh over any of them. `Topology` implements it."""

    @property
    def slices(self) -> Mapping[int, Sequence[Any]]: ...
    def devices(self, indices: Iterable[int]) -> list[Any]: ...
    def mesh(self, indices: Sequence[int]) -> Mesh: ...


class Resharder:
    """Chooses where each restored array goes, and keeps track of the sizes that are ruled out.

    A size is a number of slices, and `sizes` gives those that the policy allows. `hook` is the user's `shardings=`
    function, whose choices override the recorded layout.
    """

    def __init__(
        self, topology: MeshSource, sizes: Callable[[], Sequence[int]], hook: Callable[[Mesh, Any], Any] | None
    ) -> None:
        self._topology = topology
        self._sizes = sizes
        self._hook = hook
        self._measured: tuple[Layout, Sequence[int]] | None = None  # what `_indivisible` was computed for
        self._indivisible: dict[int, str] = {}  # for each size that the state does not divide over, why not
        self._refused: dict[int, str] = {}  # for each size on which the user's code failed, its error

    def shardings(self, layout: Layout, shapes: Any, active_mesh: ActiveMesh) -> dict[str, NamedSharding]:
        """Returns each array's sharding on this mesh, by path, or raises `IndivisibleError`.

        `shapes` is the state with a `ShapeDtypeStruct` in place of each array.
        """
        chosen = self._chosen_by_hook(shapes, active_mesh.mesh)
        shardings = {}
        indivisible = []
        cache: dict[Placement, NamedSharding] = {}  # many leaves have the same placement
        for path, placement in layout.placements.items():
            try:
                if (choice := chosen.get(path)) is not None:
                    shardings[path] = _from_choice(choice, placement, active_mesh.mesh)
                else:
                    cache[placement] = cache.get(placement) or placement.sharding(active_mesh)
                    shardings[path] = cache[placement]
            except IndivisibleError as error:
                indivisible.append(f"{path} {error}")
        if indivisible:
            more = len(indivisible) - MAX_LEAVES_NAMED
            raise IndivisibleError(
                "; ".join(indivisible[:MAX_LEAVES_NAMED]) + (f"; and {more} more" if more > 0 else "")
            )
        return shardings

    def measure(self, layout: Layout, shapes: Any) -> frozenset[int]:
        """Checks the state against every allowed size, and returns the sizes that are ruled out.

        Each is logged once, with the arrays that do not divide. Raises `ElasticRuntimeError` if no size is left.
        """
        if (layout, sizes := self._sizes()) != self._measured:
            indivisible = {size: why for size in sizes if (why := self._why_indivisible(layout, shapes, size))}
            for size in sorted(indivisible.keys() - self._indivisible.keys()):
                logger.warning("%d slices are ruled out: %s", size, indivisible[size])
            self._measured = layout, sizes
            self._indivisible = indivisible
        return self._ruled_out()

    def refuse(self, size: int, error: Exception) -> frozenset[int]:
        """Rules out a size on which the user's code could not build the mesh or the state. Returns all ruled out."""
        self._refused[size] = summarize(error)
        logger.warning("%d slices are ruled out: %s", size, self._refused[size])
        return self._ruled_out()

    def warn_of_lost_axes(self, layout: Layout, active_mesh: ActiveMesh) -> None:
        """Warns when a run first grows beyond one slice, where its recorded layout may be incomplete."""
        one_slice = len(next(iter(self._topology.slices.values())))
        sharded = any(any(placement.spec) for placement in layout.placements.values())
        if layout.devices == one_slice < len(active_mesh.devices) and sharded and not self._hook:
            logger.warning(
                "this run has only been on one slice, where jit drops the slice axis from a PartitionSpec: "
                "leaves that init_fn did not place with jax.device_put may now be replicated across slices; "
                "pass shardings= to say where they go"
            )

    def _ruled_out(self) -> frozenset[int]:
        reasons = self._indivisible | self._refused
        if reasons.keys() >= set(sizes := self._sizes()):
            size = sizes[-1]
            raise ElasticRuntimeError(
                f"the state fits no size that the policy allows; on {size} slices, {reasons[size]}"
            )
        return frozenset(reasons)

    def _why_indivisible(self, layout: Layout, shapes: Any, size: int) -> str | None:
        """Returns why the state cannot be placed on this many slices, or None if it can, or if that is unknown."""
        indices = list(self._topology.slices)[:size]
        if len(indices) < size:  # a supervised worker lacks the devices to check a larger size
            return None
        try:
            mesh = self._topology.mesh(indices)
        except (ValueError, AssertionError) as error:
            return f"the mesh builder raised {summarize(error)}"
        try:
            self.shardings(layout, shapes, ActiveMesh(mesh, self._topology.devices(indices)))
        except IndivisibleError as error:
            return str(error)
        return None

    def _chosen_by_hook(self, shapes: Any, mesh: Mesh) -> dict[str, Any]:
        """Calls the user's `shardings=`, and expands the tree prefix that it returns to one choice for each path."""
        if self._hook is None:
            return {}
        with jax.set_mesh(mesh):
            prefix = self._hook(mesh, shapes)
        choices: list[Any] = []
        jax.tree.map(
            lambda choice, subtree: choices.extend([choice] * len(jax.tree.leaves(subtree))),
            prefix,
            shapes,
            is_leaf=lambda node: node is None,
        )
        return dict(zip(flatten(shapes)[0], choices, strict=True))


def _from_choice(choice: Any, placement: Placement, mesh: Mesh) -> NamedSharding:
    if isinstance(choice, PartitionSpec):
        return checked(mesh, choice, placement.shape, placement.memory_kind)
    if isinstance(choice, NamedSharding) and isinstance(choice.mesh, Mesh):
        return checked(choice.mesh, choice.spec, placement.shape, choice.memory_kind)
    raise TypeError(f"shardings= must give each leaf a PartitionSpec, a NamedSharding or None, not {choice!r}")
