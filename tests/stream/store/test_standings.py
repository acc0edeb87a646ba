"""A verdict must come from the models, and not from the clicks that each was given."""

from dataclasses import replace

import numpy as np
import pytest

from onnstream.model.batch import Batch
from onnstream.model.validation.bookkeeping import Ledger
from onnstream.stream.simulator.market import Market
from onnstream.stream.store.standings import standings
from onnstream.stream.store.store import Store

EVENTS = 200_000
OTHER_CLICKS = "other clicks than the model in service"


@pytest.fixture
def standing_of(tmp_path):
    """Of the second of two models. Each is given as its events and their scores."""

    def standing(*models):
        stores = {name: Store(str(tmp_path / name)) for name in ("main", "shadow")}
        for store, (events, ctr) in zip(stores.values(), models, strict=True):
            ledger = Ledger()
            ledger.record(events, ctr)
            store.write_ledger(ledger.page())
        return standings(stores, "main")[1].outputs["ctr"]

    return standing


def shown(place, seed=0, random_ctr=0.03):
    """The same auctions with the same luck, won by the ad at this place from the worst. Scores are the truth."""
    auctions = Market(seed, random_ctr=random_ctr, ad_every=None).auctions(EVENTS)
    choices = auctions.ctr.argsort(axis=1)[:, place]
    events = Batch.of_outcomes(1.7e9 + np.arange(EVENTS) / 100, auctions.clicks_of(choices), np.ones(EVENTS))
    return events, auctions.ctr_of(choices)


@pytest.mark.parametrize("random_ctr", [0.002, 0.03])
def test_a_model_whose_own_choices_win_more_clicks_is_not_called_worse(standing_of, random_ctr):
    standing = standing_of(*(shown(place, random_ctr=random_ctr) for place in (10, -1)))
    assert (standing.verdict, standing.result) == (OTHER_CLICKS, None)


def test_a_model_whose_join_misses_clicks_is_not_called_better(standing_of):
    events, ctr = shown(10)
    fewer = replace(events, labels=events.labels * (np.random.default_rng(0).random(EVENTS) > 0.1))
    assert standing_of((events, ctr), (fewer, ctr)).verdict == OTHER_CLICKS


@pytest.mark.parametrize("left_out", [0, 0.002])
def test_a_better_model_keeps_its_verdict_though_it_rejects_a_few_events(standing_of, left_out):
    (events, ctr), random = shown(10), np.random.default_rng(0)
    kept = random.random(EVENTS) >= left_out
    assert standing_of((events, ctr * random.lognormal(0, 0.3, EVENTS)), (events[kept], ctr[kept])).verdict == "better"
