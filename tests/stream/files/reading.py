"""Reads a file as `train` and `produce` do, and compares the outcome with that of plain events."""

from dataclasses import replace

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import LimitSettings
from onnstream.stream.files.reading import Files
from onnstream.stream.files.selection import Selection
from onnstream.stream.files.settings import FileSettings
from onnstream.stream.formats.interface import encode_messages
from onnstream.stream.formats.json import JsonFormat


def read_events(path, features, size=1 << 20, limits=None, **settings):
    """The encoded events, their lines, and the faults."""
    limits = limits or LimitSettings()
    encoder = Encoder(features, limits)
    batches, lines, faults = [encoder.empty()], [], []
    for block in Files([path], FileSettings(**settings), limits, Selection.for_learning(features), size).blocks():
        encoded = block.encode(encoder)
        batches.append(encoded.batch)
        lines += block.lines[encoded.origins].tolist()
        faults += block.faults_with(encoded)
    return Batch.concat(batches), lines, faults


def produced(path, features, **settings):
    """The messages that `produce` would send."""
    selection = replace(Selection.for_learning(features), with_others=True)
    blocks = Files([path], FileSettings(**settings), LimitSettings(), selection).blocks()
    return [event for block in blocks for event in block.events()]


def assert_reads_as(path, events, features, **settings):
    """Both when it is learned from, and when it goes through a topic."""
    encoder = Encoder(features)
    expected = encoder.encode_records(events).batch
    batch, _, faults = read_events(path, features, **settings)
    sent = encode_messages(produced(path, features, **settings), JsonFormat(LimitSettings()), encoder)
    assert (faults, sent.rejections, len(expected)) == ([], [], len(events))
    for column in ("keys", "scales", "bag_keys", "labels", "times"):
        np.testing.assert_array_equal(getattr(batch, column), getattr(expected, column))
        np.testing.assert_array_equal(getattr(sent.batch, column), getattr(expected, column))
