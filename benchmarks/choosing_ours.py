"""onnstream as a policy: `train --resume --save` on each refresh's impressions, and a server process that is asked."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.choosing_trial import MOST_ADS, Showings
from onnstream.model.errors import Failure
from onnstream.service.commands.train import train
from onnstream.service.market.client import ScoredAds, ServerClient
from onnstream.stream.simulator.market import CONTEXT_FIELDS, CONTEXT_RECORDS, CONTEXTS, FEATURES, LIVE_ADS, Market
from onnstream.stream.store.store import Store
from tests.support.processes import wait_for
from tests.support.servers import serving

NEWEST_ADS, LITTLE_CLICKS, MANY_CLICKS = 4, 5, 50
AD_GROUPS = (
    "new, unseen",
    f"new, under {LITTLE_CLICKS} expected clicks",
    "new, all",
    "old, all",
    f"any with {MANY_CLICKS} or more",
)
_CONTEXT_TABLE = pa.Table.from_pylist(CONTEXT_RECORDS).select(CONTEXT_FIELDS)


class SpreadCoverage:
    """By group of ads: the pairs of a context and a live ad, and those whose true log odds lay within two spreads."""

    def __init__(self) -> None:
        self.pairs, self.within = Counter[str](), Counter[str]()

    def add(self, ads: np.ndarray, evidence: np.ndarray, is_within: np.ndarray) -> None:
        """`evidence` is the clicks that each ad's learned showings could expect, by the true probabilities."""
        is_new = (ads >= LIVE_ADS) & (ads > ads.max() - NEWEST_ADS)
        little = (evidence > 0) & (evidence < LITTLE_CLICKS)
        groups = is_new & (evidence == 0), is_new & little, is_new, ~is_new, evidence >= MANY_CLICKS
        for group, belongs in zip(AD_GROUPS, groups, strict=True):
            self.pairs[group] += is_within[:, belongs].size
            self.within[group] += int(is_within[:, belongs].sum())


class ServedPolicy:
    """With no `coverage` to fill, it takes the top score of /predict, and else the propensities of /choose."""

    def __init__(self, market: Market, folder: Path, server: ServerClient, coverage: SpreadCoverage | None) -> None:
        self.held = 0  # the refreshes whose model the guard kept from the server
        self._market, self._folder, self._server, self._coverage = market, folder, server, coverage
        self._store, self._evidence = Store(str(folder / "snapshots")), np.zeros(MOST_ADS)

    def propensities(self, ads: np.ndarray) -> np.ndarray:
        version = self._store.catalog().published()[0].version
        wait_for(lambda: (answers := self._server.ask("/predict", [{}])) and answers[0].version == version)
        answers = self._ask("/choose" if self._coverage else "/predict", ads)
        ctr = np.array([answer.ctr for answer in answers])
        if not self._coverage:
            is_top = ctr == ctr.max(axis=1, keepdims=True)
            return is_top / is_top.sum(axis=1, keepdims=True)
        errors = np.log(ctr / (1 - ctr)) - self._market.true_log_odds(np.arange(len(CONTEXTS))[:, None], ads)
        self._coverage.add(ads, self._evidence[ads], abs(errors) <= 2 * np.array([each.spread for each in answers]))
        return np.array([answer.propensities for answer in answers])

    def learn(self, showings: Showings) -> None:
        contexts, ads, propensities, clicks = showings
        self._evidence += np.bincount(ads, self._market.true_ctr(contexts, ads), MOST_ADS)
        columns = _CONTEXT_TABLE.take(contexts).to_pydict() | {"campaign": self._market.fields_of_ads(ads)[:, 0]}
        path = self._folder / f"{self._market.shown}.parquet"
        pyarrow.parquet.write_table(pa.table(columns | {"ad": ads, "propensity": propensities, "click": clicks}), path)
        try:
            with redirect_stdout(StringIO()):
                train([path], as_json=True, save=True, resume=True, config_path=self._folder / "onnstream.toml")
        except Failure as failure:
            if "is saved, but is not served" not in str(failure):
                raise
            logging.warning("after %d impressions: %s", self._market.shown, failure)
            self.held += 1
        path.unlink()

    def _ask(self, route: str, ads: np.ndarray) -> list[ScoredAds]:
        """In halves, since all contexts' candidates together are past a server's default limit."""
        candidates = self._market.candidates(ads)
        requests, half = [{"features": each, "candidates": candidates} for each in CONTEXT_RECORDS], len(CONTEXTS) // 2
        return [*self._server.ask(route, requests[:half]), *self._server.ask(route, requests[half:])]


@contextmanager
def served_policy(
    market: Market, folder: Path, coverage: SpreadCoverage | None, exploration: float | None = None
) -> Iterator[ServedPolicy]:
    """All that bears on a score or a choice is at its default, unless `exploration` is given."""
    serve = {"poll_seconds": 0.02} | ({} if exploration is None else {"exploration": exploration})
    features = {"label": FEATURES.label, "categorical": FEATURES.fields, "propensity": "propensity"}
    with (
        serving(folder, serve, features=features, table={"memory_mb": 16}, learn={"device": "cpu"}) as server,
        closing(ServerClient(str(server.base_url), threading.Event())) as client,
    ):
        yield ServedPolicy(market, folder, client, coverage)
