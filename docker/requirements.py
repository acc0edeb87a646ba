"""Prints what the image installs, for pip: python docker/requirements.py pyproject.toml EXTRA..."""

import sys
import tomllib
from pathlib import Path

if __name__ == "__main__":
    file, *extras = sys.argv[1:]
    project = tomllib.loads(Path(file).read_text(encoding="utf-8"))["project"]
    of_extras = [each for extra in extras for each in project["optional-dependencies"][extra]]
    print(*project["dependencies"], *of_extras, sep="\n")
