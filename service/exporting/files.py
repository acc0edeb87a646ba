"""Puts an export in its place, so that a bidder finds the old one or the whole new one, and never one that is wrong."""

import fcntl
import glob
import json
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from onnstream.model.errors import Failure
from onnstream.model.export.exporter import Export

_TOKEN_BYTES = 8


class ExportFiles:
    def __init__(self, path: Path) -> None:
        self.path, self.vectors = path, path.with_suffix(".vectors.json")
        self._draft, self._lock = (path.with_name(f".{path.name}.{job}") for job in ("draft", "lock"))

    def new_data_name(self) -> str:
        """Never used twice, since a bidder has the old file mapped while the next is written."""
        return f"{self.path.name}.{secrets.token_hex(_TOKEN_BYTES)}.data"

    def replace(self, export: Export, data_name: str) -> int:
        """Gives the bytes of the model and its data."""
        data = self.path.with_name(data_name)
        with self._lock.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._remove_unused_data()  # not afterwards, since a bidder may still be loading the last export
            try:
                size = _write(data, export.files.data) if export.files.data else 0
                size += _write(self._draft, [export.files.model])
                _check(self._draft, export.vectors)
                self._draft.replace(self.path)
            except BaseException:
                self._draft.unlink(missing_ok=True)
                self._remove_unused_data()
                raise
            _write(self._draft, [json.dumps(export.vectors).encode(), b"\n"])
            self._draft.replace(self.vectors)
        return size

    def _remove_unused_data(self) -> None:
        files = list(self.path.parent.glob(f"{glob.escape(self.path.name)}.{'[0-9a-f]' * 2 * _TOKEN_BYTES}.data"))
        model = self.path.read_bytes() if files and self.path.exists() else b""
        for file in files:
            if os.fsencode(file.name) not in model:
                file.unlink()


def _write(path: Path, pieces: Iterable[bytes | memoryview]) -> int:
    with path.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def _check(path: Path, vectors: dict[str, Any]) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for auction in vectors["auctions"]:
        inputs = {
            name: np.array(own, float if "numbers" in name else np.int64) for name, own in auction["inputs"].items()
        }
        names, wanted = list(auction["outputs"]), np.array(list(auction["outputs"].values()), float)
        if not np.allclose(session.run(names, inputs), wanted, vectors["relative_tolerance"], atol=0, equal_nan=True):
            raise Failure(
                f"ONNX Runtime {onnxruntime.__version__} does not give a server's scores for snapshot "
                f"{vectors['version']}, so it was not exported"
            )
