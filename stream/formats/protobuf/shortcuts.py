"""Finds the fields of a plan that need none of the walk's bookkeeping, and lists them by their tags."""

from collections import Counter

import numpy as np

from onnstream.stream.formats.binary import plan as tables
from onnstream.stream.formats.binary.plan import WalkPlan
from onnstream.stream.formats.protobuf import walk

_MOST_FIELDS = 512
_NUMBERS = {walk.INT32: walk.TAKE_INT32, walk.INT64: walk.TAKE_INT64}


def with_shortcuts(plan: WalkPlan) -> WalkPlan:
    shortcuts: list[int] = []
    for holder in plan.nodes:
        if holder[tables.KIND] not in (walk.MESSAGE, walk.WRAPPER):
            continue
        fields = range(holder[tables.FIRST_CHILD], holder[tables.END_CHILD])
        rivals = Counter(plan.children[field, tables.MARK] for field in fields)
        found = {}
        for field in fields if holder[tables.KIND] == walk.MESSAGE else ():
            number, node, mark = plan.children[field, [tables.NUMBER, tables.NODE, tables.MARK]].tolist()
            if number < _MOST_FIELDS and rivals[mark] == 1 and (shortcut := _shortcut(plan, field, node)):
                found[number << 3 | shortcut[0]] = shortcut[1]
        tags = (max(found, default=0) | 7) + 1  # as a shortcut, a multiple of 8 is none
        holder[tables.OTHERS] = len(shortcuts)
        shortcuts += [tags, *(found.get(tag, walk.NO_SHORTCUT) for tag in range(1, tags))]
    return plan._replace(shortcuts=np.array(shortcuts, np.int64))


def _shortcut(plan: WalkPlan, field: int, node: int) -> tuple[int, int] | None:
    """The field's wire type, and what to do."""
    row = plan.nodes[node].tolist()
    kind, leaves = row[tables.KIND], plan.leaves[row[tables.FIRST_LEAF] : row[tables.END_LEAF]].tolist()
    if row[tables.IS_ODD] or kind == walk.GROUP:
        return None
    if kind == walk.REPEATED and row[tables.FIRST_CHILD] == row[tables.END_CHILD]:
        item = _shortcut(plan, field, row[tables.OTHERS])
        return item if item and item[1] in (walk.PASS, walk.CHECK_TEXT) else None
    if kind >= walk.MESSAGE:
        return None
    if not leaves:
        return kind & 7, walk.CHECK_TEXT if kind == walk.STRING else walk.PASS
    action = walk.TAKE_TEXT if kind == walk.STRING else _NUMBERS.get(kind)
    (column, is_member), *others = leaves
    if not action or is_member or others or (kind != walk.STRING and row[tables.TAKEN_AS] < tables.NUMBERS):
        return None
    return kind & 7, action | column << 3 | field << 32
