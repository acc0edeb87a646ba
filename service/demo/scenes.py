"""What the demo can show: a falling logloss, or the clicks that exploring wins in a market."""

import sys
import threading
from typing import Any, NamedTuple, Protocol

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.validation.metrics import Quality
from onnstream.service.demo.parts import GREEDY
from onnstream.service.market.bidder import Bidder
from onnstream.service.market.client import ServerClient
from onnstream.stream.simulator import Simulator, market
from onnstream.stream.simulator.traffic import Record

_EVENTS_PER_TICK = 500

# Evidence comes in clicks, so this market has 23 times those of the usual one, and shows a result within minutes.
_RANDOM_CTR, _AD_EVERY, _WARM_UP, _AUCTIONS_PER_TICK = 0.03, 4000, 8000, 300
_PATIENCE_SECONDS = 10


class CurlExample(NamedTuple):
    purpose: str
    route: str
    request: dict[str, Any]


class Scene(Protocol):
    features: FeatureSettings
    introduction: str

    def draw(self) -> list[list[Record]]:
        """The next tick's events, for each of the models."""

    def begin(self) -> bool:
        """Asked once the server is ready, until it says yes."""

    def example(self) -> CurlExample: ...

    def comment(self, quality: Quality) -> str | None:
        """`quality` is that of the first model."""


class LoglossScene:
    features = Simulator.features
    introduction = (
        "Each event is scored before it is learned. The floor, the lowest curve on the page, is the logloss of the\n"
        "simulator's true probabilities. No model can beat it, except by luck."
    )

    def __init__(self) -> None:
        self._simulator = Simulator()

    def draw(self) -> list[list[Record]]:
        return [self._simulator.draw_with_truth(_EVENTS_PER_TICK)]

    def begin(self) -> bool:
        return True

    def example(self) -> CurlExample:
        features = {"interest": 3, "country": 0, "device": "phone", "site": 1, "position": 0, "user": 3}
        candidates = [{"advertiser": advertiser, "price": 0.99} for advertiser in (0, 1, 2)]
        return CurlExample("score three ads for one user", "/predict", {"features": features, "candidates": candidates})

    def comment(self, quality: Quality) -> str | None:
        loss, constant, floor = quality.recent.logloss, quality.recent.constant_logloss, quality.logged_recent.logloss
        if loss is None or constant is None or floor is None:
            return None
        way = max(0.0, (constant - loss) / (constant - floor)) if constant > floor else 0.0
        return (
            f"{quality.lifetime.events:>11,.0f} events   logloss {loss:.4f}   "
            f"{way:4.0%} of the way from a constant ({constant:.4f}) to the floor ({floor:.4f})"
        )


class MarketScene:
    """A greedy bidder loses by what it never learns, so it needs a model that sees only its own choices."""

    features = market.FEATURES
    introduction = (
        f"Two bidders meet the same users and the same {market.LIVE_ADS} ads. A new ad comes every {_AD_EVERY:,} "
        f"impressions, and a random choice\ngets {_RANDOM_CTR:.0%} clicks. One bidder asks /choose. The other takes "
        f'the top score of the model "{GREEDY}". Each model learns\nonly from what its own bidder showed, so their '
        "loglosses can't be compared. An oracle knows the best ad for each user."
    )

    def __init__(self, address: str, stopping: threading.Event) -> None:
        self._server = ServerClient(address, stopping, patience_seconds=_PATIENCE_SECONDS)
        self._bidders = [
            Bidder(
                market.Market(random_ctr=_RANDOM_CTR, ad_every=_AD_EVERY),
                self._server,
                name=name,
                is_greedy=name == GREEDY,
                warm_up=sys.maxsize,
            )
            for name in (None, GREEDY)
        ]
        self._market = self._bidders[0].market

    def close(self) -> None:
        self._server.close()

    def draw(self) -> list[list[Record]]:
        drawn = [bidder.draw(_AUCTIONS_PER_TICK) for bidder in self._bidders]
        for events in drawn:
            for event in events:
                del event["candidates"]  # most of its bytes, which the broker would keep in memory for nobody
        return drawn

    def begin(self) -> bool:
        """Ends both warm-ups at once, when both models are served."""
        if self._market.shown < _WARM_UP or not self._server.ask("/predict", [{"name": GREEDY}]):
            return False
        for bidder in self._bidders:
            bidder.warm_up = self._market.shown
        return True

    def example(self) -> CurlExample:
        known = self._market.candidates(self._market.live_ads(0)[-3:-1])
        request = {"features": market.CONTEXT_RECORDS[0], "candidates": [*known, {"campaign": 0, "ad": "new"}]}
        return CurlExample("choose between two known ads and a new one", "/choose", request)

    def comment(self, quality: Quality) -> str | None:
        ours, rival = (bidder.board for bidder in self._bidders)
        if not (ours.impressions and rival.impressions):
            return None
        ads = ours.good_new_ads()
        return (
            f"{ours.impressions:>9,} impressions   clicks {ours.clicks:,} against greedy's {rival.clicks:,} "
            f"({ours.clicks - rival.clicks:+,})   of an oracle's {ours.share_of_oracle:.1%} against "
            f"{rival.share_of_oracle:.1%}   good new ads untried {ads.untried} against "
            f"{rival.good_new_ads().untried}, of {ads.arrived}"
        )
