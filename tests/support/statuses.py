"""Parts of a learner's status, made up."""

from onnstream.model.validation.metrics import Sums
from onnstream.stream.status import ConversionStatus, DataWarning


def conversion_status(**changes):
    """Healthy, but for the changes."""
    waiting = dict.fromkeys(("waiting_clicks", "waiting_bytes", "waiting_conversions"), 0)
    figures = {"recent": Sums(), "calibration_so_far": None, "rates_by_delay": []}
    return ConversionStatus(
        **{"window_seconds": 60, "sampled_share": 1, "is_silent": False} | waiting | figures | changes
    )


def cvr_warning(kind):
    return DataWarning(kind, None, None, 1, None, "what happened", "cvr")
