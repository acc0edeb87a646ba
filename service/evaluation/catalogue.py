"""Encodes logged choices that have no list of candidates: those are all the ads that the log itself shows."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from xxhash import xxh3_64_intdigest

from onnstream.model.batch import Batch, SharedBags, runs
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.model.errors import ConfigError, Failure
from onnstream.service.evaluation.answers import parse_propensity
from onnstream.service.evaluation.choices import MOST_CANDIDATES, LoggedChoices, digests_of, marks_of
from onnstream.stream.files.blocks import Block, Fault
from onnstream.stream.files.selection import Selection

log = logging.getLogger(__name__)

_MOST_ADS = 1_000_000  # in all the groups


class Catalogue:
    """An ad is known by its values of `names`. An event's candidates are the ads that share its values of `within`.

    Every block goes to `collect`, and after `close` to `choices_in`.
    """

    def __init__(
        self, features: FeatureSettings, limits: LimitSettings, names: Sequence[str], within: Sequence[str]
    ) -> None:
        assert features.propensity
        self._limits, self._fields, self._propensity = limits, features.fields, features.propensity
        self._names, self._within = names, within
        # Text tells apart what a field's buckets do not, but a list has no text.
        self._texts = [
            name for name in (*names, *within) if name not in (*features.categorical, *features.multi_valued)
        ]
        carried = (features.propensity, *self._texts)
        self._encoder = Encoder(features, limits, carried=carried)
        whole = Selection.for_learning(features, carried)
        self.selection = replace(whole, numbers={*whole.numbers, features.propensity})
        self._numbers: dict[int, int] = {}  # of each ad, by its digest
        self._group_numbers: dict[int, int] = {}
        self._ads = self._encoder.empty()  # the first event of each
        self._group_of = np.empty(0, np.int64)
        self._varies = np.zeros(len(self._fields), bool)  # among the events of one ad
        self._events = 0

    def collect(self, block: Block) -> None:
        events = block.encode(self._encoder).batch
        marks = marks_of(events)
        digests, groups = self._digests(events, marks)
        distinct, firsts, inverse = np.unique(digests, return_index=True, return_inverse=True)
        new = np.sort(firsts[[digest not in self._numbers for digest in distinct.tolist()]])
        for digest in digests[new].tolist():
            self._numbers[digest] = len(self._numbers)
        if len(new):
            numbers = [self._group_numbers.setdefault(each, len(self._group_numbers)) for each in groups[new].tolist()]
            self._group_of = np.append(self._group_of, numbers)
            self._ads = Batch.concat([self._ads, replace(events[new], sampled_text=None)])
            self._require_few()
        ads = np.array([self._numbers[digest] for digest in distinct.tolist()], np.int64)
        self._varies |= (marks != marks_of(self._ads[ads])[inverse]).any(axis=0)
        self._events += len(events)

    def _require_few(self) -> None:
        names = ",".join(self._names)
        if np.bincount(self._group_of).max() > self._limits.candidates:
            raise Failure(
                f"--candidate-fields {names} gives an event more candidates than [limits] candidates, which is "
                f"{self._limits.candidates}. Name only what belongs to the ad, and narrow its rivals with --within"
            )
        if len(self._ads) > _MOST_ADS:
            raise Failure(
                f"--candidate-fields {names} gives over {_MOST_ADS:,} ads in all. Log each event's candidates"
            )

    def close(self) -> None:
        """A field that goes with the ad is its own, named or not. In the context, it would give the choice away."""
        self._sizes = np.bincount(self._group_of)
        self._starts, self._by_group = self._sizes.cumsum() - self._sizes, np.argsort(self._group_of, kind="stable")
        self._places = np.argsort(self._by_group) - self._starts[self._group_of]
        marks = marks_of(self._ads)
        tells_apart = (marks != marks[self._by_group[self._starts][self._group_of]]).any(axis=0)
        is_named = np.isin(self._fields, self._names)
        self._is_own = is_named | (tells_apart & ~self._varies & (self._events >= 2 * len(self._ads)))
        if others := [name for name, is_added in zip(self._fields, self._is_own & ~is_named, strict=True) if is_added]:
            log.info("Each ad always has the same %s, so these count among its fields too", ", ".join(others))
        if self._events and not (self._is_own & tells_apart).any():
            raise ConfigError(
                f"by --candidate-fields {','.join(self._names)}, no event has two candidates that the model can tell "
                "apart. Name the ad's own fields, and under --within only what its rivals share"
            )

    def choices_in(self, block: Block, first_line: int, faults: list[Fault]) -> Iterator[LoggedChoices]:
        """From `first_line` on. The rows that are left out are added to `faults`."""
        encoded = block.encode(self._encoder)
        faults += map(block.fault_of, encoded.rejections)
        events, lines = encoded.batch, block.lines[encoded.origins]
        digests, propensities = self._digests(events, marks_of(events))[0], np.zeros(len(events))
        ads = np.array([self._numbers.get(digest, -1) for digest in digests.tolist()], np.int64)
        for at in np.flatnonzero(lines >= first_line).tolist():
            try:
                if ads[at] < 0:
                    raise BadValue("bad_choice", "its ad was not in the file when that was first read")
                propensities[at] = parse_propensity(events.carried[at, 0], self._propensity)
            except BadValue as bad:
                faults.append(Fault(int(lines[at]), bad.reason, bad.detail, bad.field))
        good = np.flatnonzero(propensities)
        ends = self._sizes[self._group_of[ads[good]]].cumsum() // MOST_CANDIDATES
        for run in np.split(good, np.flatnonzero(np.diff(ends)) + 1) if len(good) else ():
            shown = replace(events[run], carried=np.empty((len(run), 0), object))
            yield self._with_candidates(shown, ads[run], lines[run], propensities[run])

    def _with_candidates(
        self, events: Batch, ads: np.ndarray, lines: np.ndarray, propensities: np.ndarray
    ) -> LoggedChoices:
        groups = self._group_of[ads]
        sizes = self._sizes[groups]
        rivals, event_of = self._by_group[runs(self._starts[groups], sizes)], np.arange(len(events)).repeat(sizes)
        own, bags = replace(self._ads, carried=self._ads.carried[:, :0])[rivals], events.bag_sizes.shape[1]
        plain = len(self._fields) - bags
        is_own_bag, is_own_scale = self._is_own[plain:], self._is_own[plain - events.scales.shape[1] : plain]
        candidates = replace(
            own,
            keys=np.where(self._is_own, own.keys, events.keys[event_of]),
            scales=np.where(is_own_scale, own.scales, events.scales[event_of]),
            bag_sizes=own.bag_sizes * is_own_bag,
            bag_keys=own.bag_keys[np.tile(is_own_bag, len(own)).repeat(own.bag_sizes.ravel())],
        )
        shared = SharedBags(events.bag_keys, events.bag_sizes, event_of) if bags else None
        values, is_shown = np.ones(len(rivals)), rivals == ads[event_of]
        return LoggedChoices(
            events, lines, propensities, self._places[ads], sizes, candidates, shared, values, is_shown
        )

    def _digests(self, events: Batch, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each event's ad, and of its group."""

        def column(name: str) -> np.ndarray:
            if name not in self._texts:
                return marks[:, self._fields.index(name)]
            texts = events.carried[:, 1 + self._texts.index(name)]
            return np.array([xxh3_64_intdigest(text.encode(errors="replace")) for text in texts], np.uint64)

        columns = np.column_stack([column(name) for name in (*self._within, *self._names)])
        return digests_of(columns), digests_of(columns[:, : len(self._within)])
