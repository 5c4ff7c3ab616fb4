"""Explores every state that a shrunken copy of a policy can reach, and reports the invariants that it breaks.

The search is breadth first, so each counterexample is as short as it can be.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence

from elastic_fsm.lint import invariants
from elastic_fsm.lint.catalog import finding
from elastic_fsm.lint.counterexample import Counterexample, completes, fault_free_run
from elastic_fsm.lint.shrink import shrink
from elastic_fsm.lint.state_space import Edge, StateSpace
from elastic_fsm.machine.engine import TRIGGERS_WITH_FALLBACK
from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.findings import Finding
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import State

MAX_WORK = 3_000_000  # the search gives up after this many moves, each weighted by the size of the table

_Link = tuple[int, int, Edge]
"""An edge, after the numbers of the states that it leads from and to."""


def prove(policy: Policy) -> Iterator[Finding]:
    """Yields each finding as it is found, so that a caller who needs only one need not wait for the rest."""
    space = StateSpace(shrink(policy))
    if not completes(fault_free := fault_free_run(space)):
        advice = "compare the table with the healthy path in pause_resume"
        yield _finding(
            policy,
            Counterexample("never-completes", space.model, fault_free),
            f"a run with no faults never completes; {advice}",
        )
    graph, reported = _Graph(space), set()
    for edge, source in graph.explore():
        for rule, message in invariants.violations(space.model, edge):
            # A table may lack several rows; of any other fault, the shortest case will do.
            if (key := message if rule == "unhandled-event" else rule) not in reported:
                reported.add(key)
                yield _finding(policy, Counterexample(rule, space.model, [*graph.path_to(source), edge]), message)
    if not graph.is_complete:
        advice = "compare with fewer different numbers in guards, or use fewer rows"
        yield finding("too-complex", policy.position, f"this table has too many cases to explore; {advice}")
    for stem, cycle in graph.cycles():
        rule, message = invariants.cycle_violation(cycle)
        if rule not in reported:
            reported.add(rule)
            yield _finding(policy, Counterexample(rule, space.model, [*stem, *cycle], len(stem)), message)
    if graph.is_complete and (missed := [state for state in State if state not in graph.phases]):
        yield finding(
            "unreachable-state", policy.position, f"no run reaches {' or '.join(missed)}; add a row that leads there"
        )


def _finding(policy: Policy, example: Counterexample, message: str) -> Finding:
    """Points at the last row in the counterexample that the user wrote, since the bundled rows are proved."""
    decisions = [edge.decision for edge in example.edges[example.repeats_from :] if edge.decision]
    own = [taken.row.position for taken in decisions if taken.row and not taken.row.position.is_bundled]
    position = own[-1] if own and example.rule != "unhandled-event" else policy.position
    return finding(example.rule, position, message, example)


class _Graph:
    """The states found so far, numbered in the order of their discovery, and the moves between them."""

    def __init__(self, space: StateSpace) -> None:
        self.is_complete = False
        self._space = space
        self._states = [space.start]
        self._arrivals: list[_Link | None] = [None]  # for each state, the link by which it was first reached
        # By source state, the links that do not make a cycle acceptable. A cycle of only these is a finding.
        self._suspect_links: dict[int, list[_Link]] = collections.defaultdict(list)

    @property
    def phases(self) -> set[State]:
        return {state.phase for state in self._states}

    def explore(self) -> Iterator[tuple[Edge, int]]:
        """Yields every edge with the number of its source state. Sets `is_complete` unless it has to give up."""
        numbers: dict[MachineState, int] = {self._space.start: 0}
        model = self._space.model
        # Inheriting the rows for the optional events must not push a table over the limit.
        rows = [row for row in model.policy.transitions if not TRIGGERS_WITH_FALLBACK.issuperset(row.triggers)]
        weight = 50 + len(rows) + model.total_slices
        work = 0
        for source, state in enumerate(self._states):
            for move in self._space.moves(state):
                if (work := work + weight) > MAX_WORK:
                    return
                edge = self._space.take(state, move)
                target = numbers.setdefault(edge.after, len(numbers))
                if target == len(self._states):
                    self._states.append(edge.after)
                    self._arrivals.append((source, target, edge))
                if not invariants.may_be_in_cycle(model, edge):
                    self._suspect_links[source].append((source, target, edge))
                yield edge, source
        self.is_complete = True

    def path_to(self, number: int) -> list[Edge]:
        return _trace_back(self._arrivals, number)

    def cycles(self) -> Iterator[tuple[list[Edge], list[Edge]]]:
        """One forbidden cycle for each strongly connected component that has one, after the path that leads to it."""
        component, done = _components(self._suspect_links, len(self._states)), set()
        for source, target, edge in [link for links in self._suspect_links.values() for link in links]:
            if (
                component[source] == component[target]
                and component[source] not in done
                and invariants.is_more_than_a_poll(edge)
            ):
                done.add(component[source])
                yield self.path_to(source), [edge, *self._shortest_path(target, source, component)]

    def _shortest_path(self, start: int, goal: int, component: Sequence[int]) -> list[Edge]:
        arrivals: dict[int, _Link | None] = {start: None}
        queue = [start]
        for number in queue:
            for link in self._suspect_links.get(number, ()):
                if link[1] not in arrivals and component[link[1]] == component[start]:
                    arrivals[link[1]] = link
                    queue.append(link[1])
        return _trace_back(arrivals, goal)


def _trace_back(arrivals: Sequence[_Link | None] | Mapping[int, _Link | None], number: int) -> list[Edge]:
    """The edges from the start of a search to the state `number`, found by following `arrivals` backwards."""
    edges = []
    while link := arrivals[number]:
        number, _, edge = link
        edges.append(edge)
    return edges[::-1]


def _components(links_from: Mapping[int, Sequence[_Link]], count: int) -> list[int]:
    """Labels each state with its strongly connected component, by Kosaraju's algorithm."""
    order, seen, backward = [], set(), collections.defaultdict(list)
    stack = [(number, False) for number in range(count)]
    while stack:
        number, finished = stack.pop()
        if finished:
            order.append(number)
        elif number not in seen:
            seen.add(number)
            stack.append((number, True))
            for _, target, _ in links_from.get(number, ()):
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
