"""A server's view of the IDs' evidence. It lies beside the rows, so a row's address finds it with no second lookup."""

from dataclasses import dataclass

import numpy as np

from onnstream.model.errors import Failure
from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import kernel
from onnstream.model.serving.rows import REMOVED
from onnstream.model.state import Arrays
from onnstream.model.table.evidence import SERVED_WIDTH

_ROWS, _ROW_BYTES, _EVIDENCE, _EVIDENCE_BYTES = range(4)


@dataclass(frozen=True)
class ServedEvidence:
    _files: np.ndarray  # int64 [files, 4], in the order of their rows' addresses
    _held: tuple[np.ndarray, ...]  # keeps the memory behind those addresses alive

    @staticmethod
    def none() -> "ServedEvidence":
        return ServedEvidence(np.empty((0, 4), np.int64), ())

    def with_delta(self, *files: Arrays) -> "ServedEvidence":
        pairs = [(file["weights"], file["evidence"]) for file in files if len(file["weights"])]
        for rows, own in pairs:
            if (own.shape, own.dtype, own.strides[1]) != ((len(rows), SERVED_WIDTH), np.float32, simd.FLOAT_BYTES):
                raise Failure("the snapshot's evidence does not fit its rows")
        added = [(rows.ctypes.data, rows[0].nbytes, own.ctypes.data, own.strides[0]) for rows, own in pairs]
        places = np.vstack([self._files, *added])
        return ServedEvidence(places[places[:, _ROWS].argsort()], (*self._held, *(own for _, own in pairs)))

    def of(self, addresses: np.ndarray) -> np.ndarray:
        """Takes what ServedRows.find gives. A key with no row has zeros."""
        return _evidence_of(addresses, self._files)


@kernel
def _evidence_of(addresses: np.ndarray, files: np.ndarray) -> np.ndarray:
    evidence, sources = np.zeros((len(addresses), SERVED_WIDTH), np.float32), np.zeros(len(addresses), np.int64)
    for term in range(len(addresses)):  # first all the addresses, so that the memory's delays overlap
        address = np.int64(addresses[term])
        if term and addresses[term] == addresses[term - 1]:
            sources[term] = sources[term - 1]
        elif address > REMOVED:
            file, left = 0, len(files)
            while left > 1:
                half = left >> 1
                file, left = file + half * (files[file + half, _ROWS] <= address), left - half
            row = (address - files[file, _ROWS]) // files[file, _ROW_BYTES]
            sources[term] = files[file, _EVIDENCE] + row * files[file, _EVIDENCE_BYTES]
            simd.prefetch(sources[term])
    for term in range(len(addresses)):
        if sources[term]:
            for column in range(SERVED_WIDTH):
                evidence[term, column] = simd.load(sources[term] + column * simd.FLOAT_BYTES)
    return evidence
