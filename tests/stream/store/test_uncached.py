import errno
import fcntl
import os
from itertools import pairwise

import numpy as np
import pytest

from onnstream.stream.store.storage.uncached import BLOCK_BYTES, GRAIN_BYTES, write_uncached

DATA = np.random.default_rng(0).bytes(2 * BLOCK_BYTES + GRAIN_BYTES + 77)


def in_pieces(size):
    cuts = sorted([0, 0, *np.random.default_rng(size).integers(0, size + 1, 5), size])
    return (memoryview(DATA)[start:end] for start, end in pairwise(cuts))


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0))


@pytest.mark.parametrize("size", [0, 1, GRAIN_BYTES - 1, GRAIN_BYTES, BLOCK_BYTES, BLOCK_BYTES + 1, len(DATA)])
def test_a_file_holds_its_pieces(tmp_path, size):
    write_uncached(tmp_path / "file", in_pieces(size))
    assert (tmp_path / "file").read_bytes() == DATA[:size]


@pytest.mark.parametrize("quirk", ["refuses direct writes", "cuts writes short"])
def test_an_awkward_file_system_gets_the_same_file(tmp_path, monkeypatch, quirk):
    write = os.write

    def awkwardly(descriptor, data):
        if quirk == "refuses direct writes" and is_direct(descriptor):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return write(descriptor, data[:GRAIN_BYTES] if quirk == "cuts writes short" else data)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", awkwardly)
        write_uncached(tmp_path / "file", in_pieces(len(DATA)))
    assert (tmp_path / "file").read_bytes() == DATA


def test_a_full_disk_is_reported(tmp_path, monkeypatch):
    def no_space(descriptor, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "write", no_space)
        write_uncached(tmp_path / "file", [DATA])
