"""One output of a model for each row of a frame."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from onnstream.model.errors import Failure
from onnstream.model.scorer import ModelScorer
from onnstream.model.state import SPREAD_NAMES
from onnstream.service.library.frames import Frame, FrameReader

OutputName = Literal["ctr", "cvr", "spread", "cvr_spread"]

_SPREAD_OF = {name: output for output, name in SPREAD_NAMES.items()}


def output_names(scorer: ModelScorer) -> tuple[str, ...]:
    return *scorer.outputs, *(SPREAD_NAMES[output] for output in scorer.outputs)


def predict(scorer: ModelScorer, reader: FrameReader, frame: Frame, output: OutputName) -> NDArray[np.float32]:
    """All NaN where the output is not fit to bid on."""
    if output not in get_args(OutputName):
        raise ValueError(f"output is one of {', '.join(get_args(OutputName))}, not {output!r}")
    if output not in (names := output_names(scorer)):
        raise Failure(f"this model gives {' and '.join(names)}, and no {output}")
    is_spread, pieces = output in _SPREAD_OF, [np.empty(0, np.float32)]
    for batch in reader.batches(frame):
        scored = scorer.score(batch, spread=is_spread)
        values = scored.spreads[_SPREAD_OF[output]] if is_spread else scored.cvr if output == "cvr" else scored.ctr
        pieces.append(np.full(len(batch), np.nan, np.float32) if values is None else values)
    return np.concatenate(pieces, dtype=np.float32)
