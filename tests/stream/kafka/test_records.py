import pytest
from kafka import TopicPartition, errors
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecordBatchBuilder

from onnstream.model.errors import Failure
from onnstream.stream.kafka import consumer
from onnstream.stream.kafka.records import unpack

VALUES = [b"a", None, b"", b"x" * 20_000]


def written(base_offset=0, epoch=0, codec=0):
    builder = DefaultRecordBatchBuilder(2, codec, False, -1, -1, -1, 1 << 20)
    for place, value in enumerate(VALUES):
        builder.append(3 * place, 5000 - 1000 * place, b"key" if place % 2 else None, value, [("header", b"h")])
    batch = builder.build()
    batch[:8], batch[12:16] = base_offset.to_bytes(8), epoch.to_bytes(4, signed=True)
    return bytes(batch)


def batches_in(fetched):
    return consumer._as_plain(memoryview(fetched)).value


def test_values_offsets_and_times_are_those_that_the_client_wrote():
    offsets, times, values = unpack(batches_in(written() + written(10)))
    assert (offsets.tolist(), times.tolist()) == ([0, 3, 6, 9, 10, 13, 16, 19], [5, 4, 3, 2] * 2)
    assert list(values) == [values[place] for place in range(8)] == VALUES * 2
    assert (list(values[1:3]), list(values[8:])) == (VALUES[1:3], [])


@pytest.mark.parametrize("kept", [0, 1, 20, -1])
def test_a_batch_that_is_cut_short_is_refused(kept):
    (batch,) = batches_in(written())
    with pytest.raises(Failure, match="damaged batch"):
        unpack([batch._replace(body=batch.body[:kept])])


def opened(fetched):
    """What the client makes of a fetch, and where it then stands."""
    epochs, batches = {}, []
    part = consumer._WholeBatches(1, TopicPartition("topic", 0), consumer._BatchesOf(MemoryRecords(fetched), epochs))
    try:
        while part:
            batches += [batch for record in part.take(500) for batch in record.value]
    except errors.CorruptRecordError as error:
        return len(batches), str(error)
    return list(map(list, unpack(batches))), part.next_fetch_offset, part.leader_epoch, epochs


@pytest.mark.parametrize(
    ("last", "is_plain"),
    [
        (b"", True),
        (written(30, -1), True),
        *((written(30, 4)[:kept], True) for kept in (5, 30, 61, -1)),
        (written(30, 4, codec=1), False),
        (written(30, 4)[:-5] + b"wrong", False),
    ],
    ids=lambda each: str(len(each)) if isinstance(each, bytes) else None,
)
def test_a_plain_fetch_is_opened_as_the_client_opens_it(monkeypatch, last, is_plain):
    fetched = written(0, 2) + written(10, 2) + written(20, 3) + last
    assert bool(consumer._as_plain(memoryview(fetched))) == is_plain
    fast = opened(fetched)
    monkeypatch.setattr(consumer, "_as_plain", lambda fetched: None)
    assert fast == opened(fetched)
