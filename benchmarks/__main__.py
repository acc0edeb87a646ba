"""Runs benchmarks and writes their tables into docs/benchmarks.md, whose comments hold the commands."""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
TABLE = re.compile(r"<!-- python -m benchmarks\.(?P<command>(?P<name>\w+).*) -->\n(?s:.*?)<!-- end -->")


def rewrite(command: str) -> None:
    """Each has a process of its own, so that none inherits another's memory or threads."""
    module, *arguments = shlex.split(f"benchmarks.{command}")
    printed = subprocess.check_output([sys.executable, "-m", module, *arguments], text=True).strip()
    print(printed, end="\n\n", flush=True)
    fresh = f"<!-- python -m benchmarks.{command} -->\n{printed}\n\n<!-- end -->"
    PAGE.write_text(TABLE.sub(lambda table: fresh if table["command"] == command else table[0], PAGE.read_text()))


def main() -> None:
    tables = list(TABLE.finditer(PAGE.read_text()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*dict.fromkeys(table["name"] for table in tables), "all"])
    names = parser.parse_args().names
    for table in tables:
        if "all" in names or table["name"] in names:
            rewrite(table["command"])


if __name__ == "__main__":
    main()
