"""Explores every state that a shrunken copy of a policy can reach, breadth first, for the shortest breaches."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from elastic_fsm.lint import promises
from elastic_fsm.lint.catalog import finding
from elastic_fsm.lint.counterexample import Counterexample, calm_run, completes
from elastic_fsm.lint.shrink import shrink
from elastic_fsm.lint.world import Edge, World
from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.policy.findings import Finding
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import State

MAX_WORK = 3_000_000  # moves, each weighed by the rows that it may have to try

_Arrow = tuple[int, int, Edge]


def prove(policy: Policy) -> Iterator[Finding]:
    """Lazily, so that a caller who needs only one finding need not wait for the rest."""
    world = World(shrink(policy))
    if not completes(calm := calm_run(world)):
        advice = "compare the table with the healthy path in pause_resume.yaml"
        yield _finding(
            policy,
            Counterexample("never-completes", world.model, calm),
            f"a run with no faults never completes; {advice}",
        )
    graph, reported = _Graph(world), set()
    for edge, source in graph.explore():
        for rule, message in promises.breaches(world.model, edge):
            # A table may lack several rows; of any other fault, the shortest case will do.
            if (key := message if rule == "unhandled-event" else rule) not in reported:
                reported.add(key)
                yield _finding(policy, Counterexample(rule, world.model, [*graph.path_to(source), edge]), message)
    if not graph.is_whole:
        advice = "compare with fewer different numbers in guards, or use fewer rows"
        yield finding("too-complex", policy.position, f"this table has too many cases to explore; {advice}")
    for stem, cycle in graph.cycles():
        rule, message = promises.cycle_breach(cycle)
        if rule not in reported:
            reported.add(rule)
            yield _finding(policy, Counterexample(rule, world.model, [*stem, *cycle], len(stem)), message)
    if graph.is_whole and (missed := [state for state in State if state not in graph.phases]):
        yield finding(
            "unreachable-state", policy.position, f"no run reaches {' or '.join(missed)}; add a row that leads there"
        )


def _finding(policy: Policy, example: Counterexample, message: str) -> Finding:
    """At the last row on the way that the user wrote. The bundled rows are sound until others change their meaning."""
    decisions = [edge.decision for edge in example.edges[example.repeats_from :] if edge.decision]
    bundled = set(map(str, bundled_policies().values()))
    own = [taken.row.position for taken in decisions if taken.row and taken.row.position.file not in bundled]
    position = own[-1] if own and example.rule != "unhandled-event" else policy.position
    return finding(example.rule, position, message, example)


class _Graph:
    def __init__(self, world: World) -> None:
        self.is_whole = False
        self._world = world
        self._states = [world.start]
        self._arrivals: list[_Arrow | None] = [None]
        self._onward: dict[int, list[_Arrow]] = collections.defaultdict(list)  # the moves that no cycle may have

    @property
    def phases(self) -> set[State]:
        return {state.phase for state in self._states}

    def explore(self) -> Iterator[tuple[Edge, int]]:
        numbers: dict[MachineState, int] = {self._world.start: 0}
        work, weight = 0, 50 + len(self._world.model.policy.transitions) + self._world.model.total_slices
        for source, state in enumerate(self._states):
            for move in self._world.moves(state):
                if (work := work + weight) > MAX_WORK:
                    return
                edge = self._world.take(state, move)
                target = numbers.setdefault(edge.after, len(numbers))
                if target == len(self._states):
                    self._states.append(edge.after)
                    self._arrivals.append((source, target, edge))
                if not promises.is_excused(self._world.model, edge):
                    self._onward[source].append((source, target, edge))
                yield edge, source
        self.is_whole = True

    def path_to(self, number: int) -> list[Edge]:
        return _trace(self._arrivals, number)

    def cycles(self) -> Iterator[tuple[list[Edge], list[Edge]]]:
        """For each tangle of states, the way to its nearest eventful move, and the shortest cycle through that."""
        component, done = _components(self._onward, len(self._states)), set()
        for source, target, edge in [arrow for arrows in self._onward.values() for arrow in arrows]:
            if component[source] == component[target] and component[source] not in done and promises.is_eventful(edge):
                done.add(component[source])
                yield self.path_to(source), [edge, *self._way(target, source, component)]

    def _way(self, start: int, goal: int, component: Sequence[int]) -> list[Edge]:
        arrivals: dict[int, _Arrow | None] = {start: None}
        queue = [start]
        for number in queue:
            for arrow in self._onward.get(number, ()):
                if arrow[1] not in arrivals and component[arrow[1]] == component[start]:
                    arrivals[arrow[1]] = arrow
                    queue.append(arrow[1])
        return _trace(arrivals, goal)


def _trace(arrivals: Sequence[_Arrow | None] | Mapping[int, _Arrow | None], number: int) -> list[Edge]:
    edges = []
    while arrow := arrivals[number]:
        number, _, edge = arrow
        edges.append(edge)
    return edges[::-1]


def _components(onward: Mapping[int, Sequence[_Arrow]], count: int) -> list[int]:
    """Kosaraju's algorithm: two states get one number if each leads to the other."""
    order, seen, backward = [], set(), collections.defaultdict(list)
    stack = [(number, False) for number in range(count)]
    while stack:
        number, finished = stack.pop()
        if finished:
            order.append(number)
        elif number not in seen:
            seen.add(number)
            stack.append((number, True))
            for _, target, _ in onward.get(number, ()):
                backward[target].append(number)
                stack.append((target, False))
    component = [-1] * count
    for root in reversed(order):
        waiting = [root]
        while waiting:
            if component[number := waiting.pop()] < 0:
                component[number] = root
                waiting += backward[number]
    return component
