"""Lays the wanted paths over a schema, as tables that a compiled walk can follow."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnstream.model.encoding.paths import EACH, next_index, next_keys

# What a column takes. A number or a time need not be printed for one that would only parse it again.
NOTHING, TEXT, LISTS, NUMBERS, TIMES = range(5)


class _Want(NamedTuple):
    column: int
    rest: str  # of its path: ".banner.w", "[0].w", or "" on arrival
    takes: int
    is_member: bool = False  # of a list that the path has spread


class Wanted(NamedTuple):
    """What the columns want from one value of an event, and from the values inside it."""

    wants: frozenset[_Want] = frozenset()
    is_odd: bool = False  # only the plain lookup knows what to do here
    is_event: bool = False

    @staticmethod
    def root(names: Sequence[str], takes: Sequence[int]) -> "Wanted":
        wants = frozenset(_Want(column, f".{name}", takes[column]) for column, name in enumerate(names))
        return Wanted(wants, is_event=True)

    @property
    def arrived(self) -> list[_Want]:
        return sorted(want for want in self.wants if not want.rest)

    def _steps(self, mark: str) -> Iterator[tuple[Any, _Want]]:
        """Each key (for a dot) or index (for a bracket) that a column may take next, and what it wants there."""
        for want in self.wants:
            if want.rest.startswith(mark):
                for step, rest in next_keys(want.rest) if mark == "." else [next_index(want.rest)]:
                    yield step, want._replace(rest=rest, is_member=want.is_member or step == EACH)

    def object_keys(self) -> list[str]:
        return sorted({key for key, _ in self._steps(".")})

    def under(self, key: str) -> "Wanted":
        wants = frozenset(want for step, want in self._steps(".") if step == key)
        # Two ways to one value show when its cell is written twice, but two ways to one list would be mixed.
        return Wanted(wants, is_odd=("." in key or "[" in key) and any(want.takes == LISTS for want in wants))

    def list_indexes(self) -> list[int]:
        return sorted({index for index, _ in self._steps("[")} - {EACH})

    def item(self, index: int = EACH) -> "Wanted":
        """With no index: an item that no path picks by its number."""
        wants = {want for step, want in self._steps("[") if step in (index, EACH)}
        wants |= {want._replace(is_member=True) for want in self.arrived}
        return Wanted(frozenset(wants), is_odd=any(want.is_member and want.takes != LISTS for want in wants))

    @property
    def refuses_a_list(self) -> bool:
        return self.is_event or any(want.is_member or want.takes != LISTS for want in self.arrived)


NOWHERE = Wanted()


class Child(NamedTuple):
    """A field, a branch of a union, an item by its index, a map's entry by its key, or a symbol."""

    number: int = 0
    node: int = 0
    text: str = ""
    rival: int | None = None  # the position of the first of its siblings that exclude each other
    is_implicit: bool = False  # it is zero where it is absent


class Node(NamedTuple):
    kind: int
    children: Sequence[Child] = ()
    others: int = 0  # the node of any item or entry that is not among the children
    size: int = 0  # its meaning depends on the kind
    scale: int = 0
    is_value: bool = False  # so the columns that arrive at it take it
    is_odd: bool = False


# The columns of a plan's three tables.
KIND, FIRST_CHILD, END_CHILD, FIRST_LEAF, END_LEAF, OTHERS, SIZE, SCALE, IS_ODD, TAKEN_AS = range(10)
NUMBER, NODE, TEXT_START, TEXT_END, MARK, IS_IMPLICIT = range(6)
COLUMN, IS_MEMBER = range(2)
FALSE_AND_TRUE = b"falsetrue"  # every plan's texts start with these


class WalkPlan(NamedTuple):
    nodes: np.ndarray  # the first is the event's
    children: np.ndarray
    leaves: np.ndarray
    texts: np.ndarray  # uint8, which the children's start and end point into


NodeOf = Callable[[Hashable, Wanted], int]


def make_plan(root: Hashable, wanted: Wanted, describe: Callable[[Any, Wanted, NodeOf], Node]) -> WalkPlan:
    """A node stands for a type and what is wanted of it. Where that is nothing, a recursive type meets itself."""
    pairs = [(root, wanted)]
    numbers = {pairs[0]: 0}

    def node_of(*pair: Any) -> int:
        if pair not in numbers:
            numbers[pair] = len(pairs)
            pairs.append(pair)
        return numbers[pair]

    nodes, texts = [], bytearray(FALSE_AND_TRUE)
    children: list[tuple[int, ...]] = []
    leaves: list[tuple[int, bool]] = []
    for its_type, its_wanted in pairs:  # which grows meanwhile
        node = describe(its_type, its_wanted, node_of)
        first_child, first_leaf = len(children), len(leaves)
        for position, child in enumerate(node.children):
            start = len(texts)
            texts += child.text.encode()
            mark = first_child + (position if child.rival is None else child.rival)
            children.append((child.number, child.node, start, len(texts), mark, child.is_implicit))
        takers = its_wanted.arrived if node.is_value else []
        leaves += [(want.column, want.is_member) for want in takers]
        ways = {want.takes for want in takers} or {NOTHING}
        taken_as = ways.pop() if len(ways) == 1 else TEXT
        ranges = (first_child, len(children), first_leaf, len(leaves))
        is_odd = node.is_odd or its_wanted.is_odd or (node.is_value and its_wanted.is_event)
        nodes.append((node.kind, *ranges, node.others, node.size, node.scale, is_odd, taken_as))
    tables = (np.array(rows, np.int64).reshape(-1, width) for rows, width in ((nodes, 10), (children, 6), (leaves, 2)))
    return WalkPlan(next(tables), next(tables), next(tables), np.array(texts, np.uint8))


def list_node(kind: int, item_type: Hashable, wanted: Wanted, node_of: NodeOf) -> Node:
    children = [Child(index, node_of(item_type, wanted.item(index))) for index in wanted.list_indexes()]
    return Node(kind, children, node_of(item_type, wanted.item()), is_odd=wanted.refuses_a_list)


def map_node(kind: int, value_type: Hashable, wanted: Wanted, node_of: NodeOf) -> Node:
    children = [Child(node=node_of(value_type, wanted.under(key)), text=key) for key in wanted.object_keys()]
    return Node(kind, children, node_of(value_type, NOWHERE), is_odd=bool(wanted.arrived))
