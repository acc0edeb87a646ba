"""Keeps the monitored values' counters from running backwards, which Prometheus would take for a new start."""

from collections.abc import Mapping

from msgspec.structs import replace

from onnstream.model.state import Output
from onnstream.model.validation.pricing import Counters, Pricing
from onnstream.model.validation.slices import Slices
from onnstream.stream.status import Status


class ValueCounters:
    """After a crash, each stands still until the learner's own has caught up with it."""

    def __init__(self, previous: Status | None) -> None:
        pricing = previous.pricing if previous else {}
        self._ahead: dict[Output, Counters] = {output: each.counters for output, each in pricing.items()}
        self._events = previous.events if previous else 0

    def monotonic(self, status: Status) -> dict[Output, Pricing]:
        is_catching_up = status.events < self._events
        return {output: self._raised(output, each, is_catching_up) for output, each in status.pricing.items()}

    def hand_to(self, slices: Mapping[Output, Slices]) -> None:
        """After a rewind, the learner's own go on from those that the store has shown."""
        for output, each in slices.items():
            each.count_on_from(self._ahead.get(output, {}))
        self._events = 0

    def _raised(self, output: Output, pricing: Pricing, is_catching_up: bool) -> Pricing:
        """Only values that the learner has now are shown, so none that it has forgotten comes back."""
        counters = dict(pricing.counters)
        for field, own in pricing.counters.items():
            if ahead := self._ahead.get(output, {}).get(field):
                counters[field] = shown = dict(own)
                for value in list(ahead):
                    if value in own:
                        weight, predicted, observed = map(max, own[value], ahead[value])
                        shown[value] = weight, predicted, observed
                    if shown[value] == own[value] if value in own else not is_catching_up:
                        del ahead[value]
        return replace(pricing, counters=counters)
