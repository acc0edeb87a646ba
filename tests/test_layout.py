"""What the import contracts in pyproject.toml can't say about the source."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = [path for package in ("onnstream", "model", "stream", "service") for path in (ROOT / package).rglob("*.py")]


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text()) for path in SOURCE]
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []


def test_a_group_that_repeats_possessively_is_atomic():
    """Python before 3.11.5, such as Debian 12's, keeps what a failed turn of `(?:...)*+` took (CPython gh-100061)."""
    groups = []
    for line in (line for path in SOURCE for line in path.read_text().splitlines()):
        opened = []
        for bracket in re.finditer(r"\\.|\(|\)([*+?]\+)?", line):
            if bracket[0] == "(":
                opened.append(bracket.start())
            elif bracket[0].startswith(")"):
                start = opened.pop() if opened else 0
                if bracket[1]:
                    groups.append(line[start : bracket.end()])
    assert len(groups) > 5
    assert [group for group in groups if not group.startswith("(?>")] == []
