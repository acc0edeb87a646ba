"""What `simulate --market` is told, and the bidder that follows from it."""

import json
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from onnstream.model.errors import ConfigError
from onnstream.service.config import Config
from onnstream.service.market.bidder import PROPENSITY, Bidder
from onnstream.service.market.client import ServerClient, url_of
from onnstream.stream.credentials import is_http_url
from onnstream.stream.simulator.market import AD_EVERY, FEATURES, RANDOM_CTR, WARM_UP, Market

_LEAST_CTR, _MOST_CTR, _MOST_DRIFT, _LEAST_AD_EVERY = 1e-6, 0.5, 3, 100


class MarketOptions(NamedTuple):
    """None where an option is not given."""

    url: str | None
    name: str | None
    ctr: float | None
    ad_every: int | None
    drift: float | None
    warm_up: int | None
    start: int | None

    def refuse_any(self) -> None:
        for option, value in self._asdict().items():
            if value is not None:
                raise ConfigError(f"--{option.replace('_', '-')} needs --market")

    def check(self, config: Config) -> None:
        if self.url is not None and (not is_http_url(self.url) or "?" in self.url):
            raise ConfigError("--url must be an address such as http://127.0.0.1:8000, with no password or query")
        if self.ctr is not None and not _LEAST_CTR <= self.ctr <= _MOST_CTR:
            raise ConfigError(f"--ctr must lie between {_LEAST_CTR:f} and {_MOST_CTR}. For 3 %, give 0.03")
        if self.drift is not None and not 0 <= self.drift <= _MOST_DRIFT:
            raise ConfigError(f"--drift is in log odds, and must lie between 0 and {_MOST_DRIFT}. Try 0.25")
        if self.ad_every and self.ad_every < _LEAST_AD_EVERY:
            raise ConfigError(f"--ad-every must be {_LEAST_AD_EVERY} or more, or 0 for no new ads")
        if (features := config.declared_features) and "ad" not in features.fields:
            raise ConfigError(
                f'{config.path}: with no field "ad", the model could not tell the market\'s ads apart. Set [features] '
                f'label = "{FEATURES.label}" and categorical = {json.dumps(FEATURES.fields)}'
            )

    @contextmanager
    def bidder(self, config: Config, seed: int, stopping: threading.Event) -> Iterator[Bidder]:
        ad_every = AD_EVERY if self.ad_every is None else self.ad_every or None
        market = Market(seed, random_ctr=self.ctr or RANDOM_CTR, ad_every=ad_every, drift=self.drift or 0.0)
        market.skip(self.start or 0)
        features, token = config.declared_features, next(iter(config.serve.tokens), None)
        with closing(ServerClient(self.url or url_of(config.serve), stopping, token)) as server:
            yield Bidder(
                market,
                server,
                name=self.name,
                warm_up=WARM_UP if self.warm_up is None else self.warm_up,
                propensity_name=(features and features.propensity) or PROPENSITY,
                most_candidates=config.limits.candidates,
            )
