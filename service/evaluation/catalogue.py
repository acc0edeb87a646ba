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
# A field is suspected of being the ad's where it changes so much less among one ad's events than among all.
_STEADY, _FEWEST_CHANGES = 0.7, 100


class Catalogue:
    """`names` are an ad's own, and the first is its ID. An event's candidates are the ads that share its `within`.

    Every block goes to `collect`. Each pass after that begins with `start`.
    """

    def __init__(
        self, features: FeatureSettings, limits: LimitSettings, names: Sequence[str], within: Sequence[str]
    ) -> None:
        assert features.propensity
        self._limits, self._fields, self._propensity = limits, features.fields, features.propensity
        self._id = [names[0]] if names[0] in self._fields else names[0].split("+")
        self._within, self._is_named = within, np.isin(self._fields, [*self._id, *names])
        # Text tells apart what a field's buckets do not, but a list has no text.
        keyed = (*features.categorical, *features.multi_valued)
        self._texts = [name for name in (*self._id, *within) if name not in keyed]
        carried = (features.propensity, *self._texts)
        self._encoder = Encoder(features, limits, carried=carried)
        whole = Selection.for_learning(features, (*carried, *names[1:]))
        self.selection = replace(whole, numbers={*whole.numbers, features.propensity})
        self._numbers: dict[int, int] = {}  # of each ad, by its digest
        self._group_numbers: dict[int, int] = {}
        self._firsts = self._latest = _bare(self._encoder.empty())  # an event of each ad
        self._group_of = np.empty(0, np.int64)
        self._other_values = {name: set[int]() for name in names[1:] if name in features.categorical}
        # By field: the events that differ from their own ad's first, and from that of their neighbour's ad.
        self._changes, self._events = np.zeros((2, len(self._fields)), np.int64), 0
        self._is_own = np.empty(0, bool)

    def collect(self, block: Block) -> None:
        events = block.encode(self._encoder).batch
        marks = marks_of(events)
        digests, groups = self._digests(events, marks)
        distinct, firsts = np.unique(digests, return_index=True)
        new = np.sort(firsts[[digest not in self._numbers for digest in distinct.tolist()]])
        for digest in digests[new].tolist():
            self._numbers[digest] = len(self._numbers)
        if len(new):
            numbers = [self._group_numbers.setdefault(each, len(self._group_numbers)) for each in groups[new].tolist()]
            self._group_of = np.append(self._group_of, numbers)
            self._firsts = Batch.concat([self._firsts, _bare(events[new])])
            self._require_few()
        for name, seen in self._other_values.items():
            seen.update(marks[:, self._fields.index(name)].tolist() if len(seen) <= _MOST_ADS else ())
        order = np.argsort(groups, kind="stable")
        marks, of_ads = marks[order], marks_of(self._firsts[self._ads_of(digests[order])])
        self._changes += (marks != of_ads).sum(axis=0), (marks != np.roll(of_ads, 1, axis=0)).sum(axis=0)
        self._events += len(events)

    def _require_few(self) -> None:
        name = "+".join(self._id)
        if np.bincount(self._group_of).max() > self._limits.candidates:
            raise Failure(
                f"--candidate-fields: {name} gives an event more candidates than [limits] candidates, which is "
                f"{self._limits.candidates}. Name the ad's ID first, and narrow its rivals with --within"
            )
        if len(self._firsts) > _MOST_ADS:
            raise Failure(f"--candidate-fields: {name} gives over {_MOST_ADS:,} ads. Log each event's candidates")

    def start(self) -> None:
        self._latest = self._firsts
        if not len(self._is_own):
            self._sizes = np.bincount(self._group_of)
            self._starts, self._by_group = self._sizes.cumsum() - self._sizes, np.argsort(self._group_of, kind="stable")
            self._places = np.argsort(self._by_group) - self._starts[self._group_of]
            self._is_own = self._own_fields()

    def _own_fields(self) -> np.ndarray:
        """One that goes with the ad is its own, named or not. In the context, it would give the choice away."""
        marks, fields, name = marks_of(self._firsts), np.array(self._fields), "+".join(self._id)
        for other, seen in self._other_values.items():
            if len(seen) > len(marks):
                raise ConfigError(
                    f"--candidate-fields: {other} has more values than {name}, so {name} is no ID of an ad. Name the "
                    f"ID first, or write {name}+{other} if it takes both"
                )
        tells_apart = (marks != marks[self._by_group[self._starts][self._group_of]]).any(axis=0)
        in_an_ad, in_all = self._changes
        is_own = self._is_named | (tells_apart & (in_an_ad == 0) & (self._events >= 2 * len(marks)))
        if self._events and not (is_own & tells_apart).any():
            raise ConfigError(
                f'--candidate-fields: by "{name}", no event has two candidates that the model can tell apart. Name '
                "the ad's own columns, and under --within only what its rivals share"
            )
        if steady := ",".join(fields[~is_own & (in_an_ad < _STEADY * in_all) & (in_all >= _FEWEST_CHANGES)]):
            raise ConfigError(
                f"an ad tends to keep its {steady}, which may be the ad's or the context's. Add what is the ad's to "
                "--candidate-fields, and the rest to --within"
            )
        if added := ", ".join(fields[is_own & ~self._is_named]):
            log.info("Each ad always has the same %s, so --candidate-fields is taken to name that too", added)
        return is_own

    def choices_in(self, block: Block, first_line: int, faults: list[Fault]) -> Iterator[LoggedChoices]:
        """From `first_line` on. The rows that are left out are added to `faults`."""
        encoded = block.encode(self._encoder)
        faults += map(block.fault_of, encoded.rejections)
        events, lines = encoded.batch, block.lines[encoded.origins]
        ads, propensities = self._ads_of(self._digests(events, marks_of(events))[0]), np.zeros(len(events))
        for at in np.flatnonzero(lines >= first_line).tolist():
            try:
                if ads[at] < 0:
                    raise BadValue("bad_choice", "its ad was not in the file when that was first read")
                propensities[at] = parse_propensity(events.carried[at, 0], self._propensity)
            except BadValue as bad:
                faults.append(Fault(int(lines[at]), bad.reason, bad.detail, bad.field))
        if not len(good := np.flatnonzero(propensities)):
            return
        events, ads, lines, propensities = _bare(events[good]), ads[good], lines[good], propensities[good]
        showings, groups = _Showings(self._latest, events, ads), self._group_of[ads]
        ends = self._sizes[groups].cumsum() // MOST_CANDIDATES
        for run in np.split(np.arange(len(ads)), np.flatnonzero(np.diff(ends)) + 1):
            sizes, shown = self._sizes[groups[run]], events[run]
            rivals, event_of = self._by_group[runs(self._starts[groups[run]], sizes)], np.arange(len(run)).repeat(sizes)
            candidates = self._laid_over(showings.last_before(rivals, run[event_of]), shown, event_of)
            logged = shown, lines[run], propensities[run], self._places[ads[run]], sizes
            yield LoggedChoices(*logged, *candidates, np.ones(len(rivals)), rivals == ads[run][event_of])
        self._latest = showings.last_before(np.arange(len(self._latest)), len(ads))

    def _laid_over(self, ads: Batch, events: Batch, event_of: np.ndarray) -> tuple[Batch, SharedBags | None]:
        bags = events.bag_sizes.shape[1]
        plain = len(self._fields) - bags
        is_own_bag, is_own_scale = self._is_own[plain:], self._is_own[plain - events.scales.shape[1] : plain]
        candidates = replace(
            ads,
            keys=np.where(self._is_own, ads.keys, events.keys[event_of]),
            scales=np.where(is_own_scale, ads.scales, events.scales[event_of]),
            bag_sizes=ads.bag_sizes * is_own_bag,
            bag_keys=ads.bag_keys[np.tile(is_own_bag, len(ads)).repeat(ads.bag_sizes.ravel())],
        )
        return candidates, SharedBags(events.bag_keys, events.bag_sizes, event_of) if bags else None

    def _ads_of(self, digests: np.ndarray) -> np.ndarray:
        return np.array([self._numbers.get(digest, -1) for digest in digests.tolist()], np.int64)

    def _digests(self, events: Batch, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each event's ad, and of its group."""

        def column(name: str) -> np.ndarray:
            if name not in self._texts:
                return marks[:, self._fields.index(name)]
            texts = events.carried[:, 1 + self._texts.index(name)]
            return np.array([xxh3_64_intdigest(text.encode(errors="replace")) for text in texts], np.uint64)

        columns = np.column_stack([column(name) for name in (*self._within, *self._id)])
        return digests_of(columns), digests_of(columns[:, : len(self._within)])


def _bare(events: Batch) -> Batch:
    return replace(events, carried=np.empty((len(events), 0), object), sampled_text=None)


class _Showings:
    """An ad's fields may change. The chosen one too is taken as it was before, or the model would know the choice."""

    def __init__(self, latest: Batch, events: Batch, ads: np.ndarray) -> None:
        """`latest` has a row for each ad, from before these events."""
        self._rows, self._span = Batch.concat([latest, events]), len(events) + 1
        places = np.r_[np.arange(len(latest)) * self._span, ads * self._span + np.arange(1, self._span)]
        self._order = np.argsort(places)
        self._places = places[self._order]

    def last_before(self, ads: np.ndarray, events: np.ndarray | int) -> Batch:
        return self._rows[self._order[np.searchsorted(self._places, ads * self._span + events, "right") - 1]]
