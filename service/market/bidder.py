"""Shows the ads that a server picks, and logs each choice with its click."""

import logging
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from onnstream.service.market.client import ServerClient, Stopped
from onnstream.stream.simulator.market import CONTEXT_RECORDS, LIVE_ADS, WARM_UP, Auctions, Market
from onnstream.stream.simulator.scoreboard import Scoreboard
from onnstream.stream.simulator.traffic import TRUE_CTR, Record

log = logging.getLogger(__name__)

PROPENSITY = "propensity"
_AUCTIONS_AT_ONCE = 250


class Bidder:
    """It chooses at random until the market has shown `warm_up` impressions, and while the server has no model."""

    def __init__(
        self,
        market: Market,
        server: ServerClient,
        *,
        name: str | None = None,
        is_greedy: bool = False,
        warm_up: int = WARM_UP,
        propensity_name: str = PROPENSITY,
        most_candidates: int = _AUCTIONS_AT_ONCE * LIVE_ADS,
    ) -> None:
        """`name` is the model to ask. A greedy bidder takes the top score of /predict, and else it asks /choose."""
        self.market, self.board, self.warm_up = market, Scoreboard(market), warm_up
        self.unadvised = 0  # the choices after the warm-up that the server had no model for
        self._server, self._is_greedy, self._propensity_name = server, is_greedy, propensity_name
        self._named = {"name": name} if name else {}
        self._at_once = max(1, min(most_candidates // LIVE_ADS, _AUCTIONS_AT_ONCE))
        self._random, self._has_model = np.random.default_rng([market.seed, 2, market.shown]), True

    def draw(self, count: int) -> list[Record]:
        """The next impressions as logged choices. There are fewer only if it is stopped."""
        events: list[Record] = []
        with suppress(Stopped):
            while len(events) < count:
                events += self._bid(min(count - len(events), self._at_once))
        return events

    def _bid(self, most: int) -> list[Record]:
        to_warm_up = self.warm_up - self.market.shown
        auctions = self.market.auctions(min(most, to_warm_up) if to_warm_up > 0 else most)
        candidates, count = self.market.candidates(auctions.ads), len(auctions.contexts)
        written = msgspec.Raw(msgspec.json.encode(candidates))
        advice = None if to_warm_up > 0 else self._ask(auctions, written)
        choices, propensities = advice or (self._random.integers(LIVE_ADS, size=count), np.full(count, 1 / LIVE_ADS))
        if to_warm_up <= 0:
            self.board.add(auctions, choices)
            self._note(advice is not None, count)
        columns = auctions.contexts, choices, propensities, auctions.clicks_of(choices), auctions.ctr_of(choices)
        return [
            {
                "click": int(click),
                **CONTEXT_RECORDS[context],
                **candidates[choice],
                self._propensity_name: propensity,
                TRUE_CTR: round(ctr, 8),
                "choice": choice,
                "candidates": written,
            }
            for context, choice, propensity, click, ctr in zip(*(each.tolist() for each in columns), strict=True)
        ]

    def _ask(self, auctions: Auctions, candidates: msgspec.Raw) -> tuple[np.ndarray, np.ndarray] | None:
        """The choices, and the chance that each had."""
        requests: list[dict[str, Any]] = [
            {"features": CONTEXT_RECORDS[context], "candidates": candidates, **self._named}
            for context in auctions.contexts.tolist()
        ]
        if self._is_greedy:
            answers = self._server.ask("/predict", requests)
            return self._top_of(np.array([answer.ctr for answer in answers])) if answers else None
        for serial, request in enumerate(requests, auctions.first):
            request["seed"] = f"{self.market.seed}-{serial}"
        if not (answers := self._server.ask("/choose", requests)):
            return None
        choices = np.array([answer.choice for answer in answers])
        return choices, np.array([answer.propensities[answer.choice] for answer in answers])

    def _top_of(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ties are broken at random."""
        is_top = scores == scores.max(axis=1, keepdims=True)
        return (is_top + self._random.random(scores.shape)).argmax(axis=1), 1 / is_top.sum(axis=1)

    def _note(self, has_model: bool, count: int) -> None:
        if not has_model:
            self.unadvised += count
        if has_model != self._has_model:
            log.info("The server has a model now" if has_model else "The server has no model, so choices are random")
        self._has_model = has_model

    def report(self) -> str:
        board, ads = self.board, self.board.good_new_ads()
        if not board.impressions:
            return f"All ads were chosen at random, since the warm-up lasts for {self.warm_up:,} impressions"
        lines = [
            f"After the warm-up, {board.impressions:,} impressions got {board.clicks:,} clicks",
            f"By the true probabilities, that is {board.share_of_oracle:.1%} of an oracle's clicks. "
            f"A random choice gets {board.random_clicks / board.oracle_clicks:.1%}",
            f"Good new ads: {ads.arrived:,}. Shown under {board.trial_showings:,} times: {ads.untried:,}. "
            f"Never shown: {ads.never_shown:,}",
        ]
        if self.unadvised:
            lines.append(f"The server had no model for {self.unadvised:,} of the choices, so those were random")
        return "\n".join(lines)
