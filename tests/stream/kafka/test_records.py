import pytest
from kafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from onnstream.model.errors import Failure
from onnstream.stream.kafka.records import unpack

VALUES = [b"a", None, b"", b"x" * 20_000]


class Fetched(DefaultRecordBatch):
    def body(self):
        return self._buffer[self.HEADER_STRUCT.size :]


def written():
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1 << 20)
    for place, value in enumerate(VALUES):
        builder.append(3 * place, 5000 - 1000 * place, b"key" if place % 2 else None, value, [("header", b"h")])
    return builder.build()


def test_values_offsets_and_times_are_those_that_the_client_wrote():
    offsets, times, values = unpack([Fetched(written()), Fetched(written())])
    assert (offsets.tolist(), times.tolist(), values) == ([0, 3, 6, 9] * 2, [5, 4, 3, 2] * 2, VALUES * 2)


@pytest.mark.parametrize("kept", [0, 1, 20, -1])
def test_a_batch_that_is_cut_short_is_refused(kept):
    header, body = written()[:61], written()[61:]
    with pytest.raises(Failure, match="damaged batch"):
        unpack([Fetched(header + body[:kept])])
