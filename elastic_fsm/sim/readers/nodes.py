"""Assigns a file's named or numbered nodes to slices."""

import math
import re
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from elastic_fsm.sim.readers.numbers import parse_whole
from elastic_fsm.sim.readers.options import MAX_NODES, ReadOptions, UnreadableTrace, counted, quoted
from elastic_fsm.sim.trace import MAX_SLICES

_HOST = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*+\])++")
_RANGE = re.compile(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*")


class NodeNumbering(NamedTuple):
    numbers: dict[str, int]  # by each spelling in the file
    per_slice: int
    notes: list[str]


def number_nodes(names: Sequence[str], lines: Sequence[int], are_slices: bool, options: ReadOptions) -> NodeNumbering:
    """Numbers the nodes: whole numbers keep their value, and names count up by first appearance.

    `names` is in order of time, with an empty name for a row that has none.
    """
    wholes = {name: parse_whole(name) for name in dict.fromkeys(names) if name}
    numbers = {name: number for name, number in wholes.items() if number is not None}
    per_slice = 1 if are_slices else options.nodes_per_slice
    if len(numbers) == len(wholes):
        how = "with their own numbers"
    elif are_slices:
        name = next(name for name in wholes if name not in numbers)
        fix = "write a whole number from 0, or call the column `node` if it holds names"
        raise UnreadableTrace(lines[names.index(name)], f"{quoted(name)} is not a slice; {fix}")
    else:
        hosts: dict[str, int] = {}
        numbers = {name: hosts.setdefault(name.casefold(), len(hosts)) for name in wholes}
        how = "numbered by first appearance"
    needed = max(numbers.values(), default=0) + 1
    if needed > options.slices * per_slice:
        name = next(name for name, number in numbers.items() if number >= options.slices * per_slice)
        raise UnreadableTrace(lines[names.index(name)], _no_room(name, needed, are_slices, options))
    if are_slices:
        unused = options.nodes_per_slice > 1
        return NodeNumbering(
            numbers, 1, ["the file names slices, so --nodes-per-slice has no effect"] if unused else []
        )
    note = f"{counted(len(set(numbers.values())), 'node')} {how}, {per_slice} to a slice"
    return NodeNumbering(numbers, per_slice, [note] if numbers else [])


def _no_room(name: str, needed: int, are_slices: bool, options: ReadOptions) -> str:
    """The message for a node that does not fit in the job, with the options that would make room."""
    slices = needed if are_slices else -(-needed // options.nodes_per_slice)
    fix = f"give --slices {slices}" if slices <= MAX_SLICES else f"that needs over {MAX_SLICES:,} slices, so correct it"
    if are_slices:
        return f"slice {name} is out of range, as --slices {options.slices} means 0 to {options.slices - 1}; {fix}"
    room = f"{counted(options.slices, 'slice')} of {counted(options.nodes_per_slice, 'node')}"
    wider = f"--nodes-per-slice {-(-needed // options.slices)}"
    return f"node {quoted(name)} does not fit in {room}, as the file needs {needed:,}; {fix}, or give {wider}"


def expand_hosts(text: str, line: int) -> list[str]:
    """Expands a Slurm host list: `gpu[01-02],login` gives gpu01, gpu02 and login."""
    if ("[" not in text and "," not in text) or parse_whole(text) is not None:
        return [text]
    malformed = UnreadableTrace(line, f"{quoted(text)} is not a host list; write one such as gpu[01-04,07],login")
    hosts: list[str] = []
    for host in _HOST.findall(text):
        parts = re.split(r"\[(.*?)\]", host.strip())
        choices = [[part] for part in parts]
        for index in range(1, len(parts), 2):
            choices[index] = []
            for span in parts[index].split(","):
                match = _RANGE.fullmatch(span)
                if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
                    raise malformed
                choices[index] += (str(number).zfill(len(match[1])) for number in numbers[: MAX_NODES + 1])
                if len(hosts) + math.prod(map(len, choices)) > MAX_NODES:
                    raise UnreadableTrace(line, f"{quoted(text)} names over {MAX_NODES:,} nodes; correct its ranges")
        hosts += filter(None, map("".join, product(*choices)))
    if not hosts or _HOST.sub("", text).strip(","):
        raise malformed
    return hosts
