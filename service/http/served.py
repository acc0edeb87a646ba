"""The answers that one version of a model gives."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from onnstream.model.batch import Candidates
from onnstream.model.choosing import Choices, Offers, choose
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.scorer import Scored
from onnstream.model.serving.envelopes import BadQuery, ChooseEnvelope, Envelope, Faults, PredictEnvelope, open_request
from onnstream.model.serving.query import Query, read_query
from onnstream.model.state import SPREAD_NAMES
from onnstream.service.http.field_counts import FieldCounts
from onnstream.service.http.metrics import CANDIDATES
from onnstream.service.http.model_counts import ModelCounts
from onnstream.service.http.model_info import ModelInfo
from onnstream.stream.following.cache import Cache
from onnstream.stream.following.follower import LoadedModel

Answer = dict[str, Any]


class Asked(NamedTuple):
    """Requests to one model, read and ready to score."""

    envelopes: Sequence[Envelope]
    query: Query
    candidates: Candidates
    sizes: list[int]  # the rows of each; one that has failed has none


@dataclass(frozen=True)
class Served:
    model: LoadedModel
    cache: Cache
    exploration: float
    field_counts: FieldCounts
    counts: ModelCounts

    @property
    def origin(self) -> Answer:
        return {"version": self.model.manifest.version} | ({"name": self.model.name} if self.model.name else {})

    def info(self) -> ModelInfo:
        manifest, scorer = self.model.manifest, self.model.scorer
        return ModelInfo(
            version=manifest.version,
            created=manifest.created,
            age_seconds=max(0.0, time.time() - manifest.created),
            events=manifest.events,
            ids=scorer.ids,
            pinned=self.cache.read_offer().pinned is not None,
            features=scorer.features,
            model=scorer.settings,
            name=self.model.name,
            conversion_window_seconds=manifest.definition.get("conversions", {}).get("window_seconds"),
            cvr_unfit_because=scorer.unfit.get("cvr"),
        )

    def read(self, envelopes: Sequence[Envelope], faults: Faults, other_rows: int = 0) -> Asked:
        """May raise BadQuery. It counts nothing, since a later request of the batch may yet have it refused."""
        encoder = self.model.encoder
        query = read_query(envelopes, faults, encoder.reader, encoder.limits, other_rows)
        if isinstance(envelopes[0], ChooseEnvelope):
            self._check_choices(cast(Sequence[ChooseEnvelope], envelopes), query)
        candidates = query.candidates(encoder, time.time())
        return Asked(envelopes, query, candidates, query.requests.rows(faults.by_request))

    def predict(self, asked: Asked) -> list[Answer]:
        """One for each request, also for those that have failed."""
        wants_spread = [each.spread is True for each in cast(Sequence[PredictEnvelope], asked.envelopes)]
        scored = self._score_and_count(asked, spread=True in wants_spread)
        answers = self._answers(_lists_of(scored), asked.sizes)
        if scored.variances and False in wants_spread:
            for answer, wants in zip(answers, wants_spread, strict=True):
                for output in () if wants else scored.variances:
                    del answer[SPREAD_NAMES[output]]
        return answers

    def choose(self, asked: Asked) -> list[Answer]:
        """One for each request, also for those that have failed."""
        if not any(asked.sizes):
            return [{} for _ in asked.sizes]
        scored = self._score_and_count(asked, spread=True)
        chosen = self._choose(asked, scored)
        self.counts.add_choices(len(asked.sizes) - len(asked.query.faults.by_request), chosen)
        answers = self._answers({"propensities": chosen.propensities.tolist()} | _lists_of(scored), asked.sizes)
        return [{"choice": choice} | answer for choice, answer in zip(chosen.choices.tolist(), answers, strict=True)]

    def examine(self, asked: Asked) -> list[Answer]:
        """For a person who tries one request out, so it counts nothing in the metrics.

        It adds, for each row, the fields with a value that the first output does not know, and the same for a second.
        """
        scorer, candidates = self.model.scorer, asked.candidates
        answer = self.origin | _lists_of(scorer.score(*candidates))
        for key, output in zip(("unknown", "cvr_unknown"), scorer.outputs, strict=False):
            rows = scorer.unknown_cells(candidates.batch, candidates.shared, output).tolist()
            answer[key] = [[*compress(scorer.features.fields, row)] for row in rows]
        return [answer]

    def warm_up(self) -> None:
        """Has the kernels of /choose compiled or loaded before a caller has to wait for that."""
        encoder, scorer, limits = self.model.encoder, self.model.scorer, LimitSettings()
        envelopes = [open_request(b'{"candidates": [{}, {}]}', limits, ChooseEnvelope)]
        query = read_query(envelopes, Faults(), encoder.reader, limits)
        candidates = query.candidates(encoder, time.time())
        scored = scorer.score(*candidates, spread=True)
        if scorer.outputs[0] not in scorer.unfit:
            self._choose(Asked(envelopes, query, candidates, [2]), scored)

    def _check_choices(self, envelopes: Sequence[ChooseEnvelope], query: Query) -> None:
        scorer, requests, faults = self.model.scorer, query.requests, query.faults
        unfit = scorer.unfit.get(scorer.outputs[0])
        for number, (envelope, (start, end)) in enumerate(zip(envelopes, pairwise(requests.starts), strict=True)):
            count, values = end - start - 1, envelope.values
            if not count:
                bad = BadQuery("invalid", "candidates: there are none to choose from. Give a list of one or more")
            elif isinstance(values, list) and len(values) != count:
                cause = f"there are {len(values)}, and {count} candidate{'s' * (count > 1)}"
                bad = BadQuery("invalid", f"values: {cause}. Give one for each, or leave the key out")
            elif unfit:
                cause = f"{scorer.outputs[0]} is this model's only score, and is not fit to bid on: {unfit}"
                bad = BadQuery("unavailable", f"candidates: there is no score to choose by. {cause}")
            else:
                continue
            faults.add(number, BadQuery(bad.kind, f"{faults.place_of(number)}.{bad}".removeprefix(".")))

    def _choose(self, asked: Asked, scored: Scored) -> Choices:
        output, keys = self.model.scorer.outputs[0], asked.candidates.batch.keys
        scores, variances = scored.scores[output], scored.variances[output]
        assert scores is not None and variances is not None
        values, seeds, end = np.ones(len(keys)), [], 0
        for envelope, size in zip(cast(Sequence[ChooseEnvelope], asked.envelopes), asked.sizes, strict=True):
            start, end = end, end + size
            if size and isinstance(envelope.values, list):
                values[start:end] = envelope.values
            seeds.append(str(envelope.seed) if isinstance(envelope.seed, (str, int)) else None)
        offers = Offers(scores, variances, self.model.scorer.new_variances(output), keys, np.array(asked.sizes), values)
        return choose(offers, seeds, self.exploration)

    def _score_and_count(self, asked: Asked, *, spread: bool) -> Scored:
        scored = self.model.scorer.score(*asked.candidates, spread=spread)
        self.field_counts.record(asked.query, self.model.encoder.reader, scored.missing, scored.unknown)
        self.counts.answers += len(asked.sizes) - len(asked.query.faults.by_request)
        CANDIDATES.inc(len(asked.candidates.batch))
        return scored

    def _answers(self, lists: dict[str, list[float] | None], sizes: list[int]) -> list[Answer]:
        origin = self.origin
        if len(sizes) == 1:
            return [lists | origin]
        return [
            {key: values and values[start:end] for key, values in lists.items()} | origin
            for start, end in pairwise(accumulate(sizes, initial=0))
        ]


def _lists_of(scored: Scored) -> dict[str, list[float] | None]:
    lists: dict[str, list[float] | None] = {
        output: None if scores is None else scores.tolist() for output, scores in scored.scores.items()
    }
    for output, spreads in scored.spreads.items() if scored.variances else ():
        lists[SPREAD_NAMES[output]] = None if spreads is None else spreads.tolist()
    return lists
