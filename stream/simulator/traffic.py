"""Endless ad traffic whose true click probabilities are known.

An event's log odds are a sum of effects. Each is `strength * cos(angle)`, where the angle adds up a hashed phase for
each ID that the effect depends on, and a drift that grows with the count of events. So an effect of two fields is an
inner product of two vectors, which no linear model can express, and nothing is stored for any ID.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnstream.model.encoding.columns import TextColumn
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.settings import SimulatedFault
from onnstream.stream.simulator.sessions import Sessions

Record = dict[str, Any]
TRUE_CTR = "true_ctr"


class Effect(NamedTuple):
    fields: tuple[str, ...]
    strength: float


MAIN_EFFECTS = (
    Effect(("user",), 0.15),
    Effect(("country",), 0.25),
    Effect(("device",), 0.2),
    Effect(("site",), 0.5),
    Effect(("advertiser",), 0.35),
    Effect(("ad",), 0.45),
)
PAIR_EFFECTS = (
    Effect(("interest", "advertiser"), 0.9),
    Effect(("site", "advertiser"), 0.6),
    Effect(("country", "ad"), 0.5),
    Effect(("device", "site"), 0.5),
    Effect(("interest", "position"), 0.5),
)

_BASE_LOG_ODDS = -2.0
_POSITION_LOG_ODDS = -0.15  # for each place further down the page
_PRICE_LOG_ODDS = -0.25  # for each unit of ln(price)
_SITES, _LIVE_ADS, _ADVERTISERS, _INTERESTS, _COUNTRIES, _POSITIONS = 500, 1000, 40, 12, 20, 5
_DEVICES = pa.array(["phone", "desktop", "tablet", "tv"])


class Simulator:
    """The events depend on the seed and on when `shift` is called, but not on how many are drawn at a time."""

    features = FeatureSettings(
        label="click",
        categorical=("user", "interest", "country", "device", "site", "position", "advertiser", "ad"),
        numeric=("price",),
    )

    def __init__(
        self,
        seed: int = 0,
        *,
        main_effects: bool = True,
        pair_effects: bool = True,
        drift_period: int | None = 50_000_000,
        ad_lifetime: int | None = 2_000_000,
        users: int = 10_000_000,
        fatigue: bool = False,
    ) -> None:
        """`drift_period` is the events in which every effect swings through one cycle, and `ad_lifetime` those after
        which each of the 1,000 live ads gives way to a new one. None switches either off. With `fatigue`, users come
        in sessions, and tire of an ad.
        """
        self._traffic, self._world, of_sessions = np.random.default_rng(seed).spawn(3)
        self._sessions = Sessions(of_sessions) if fatigue else None
        self._effects = (MAIN_EFFECTS if main_effects else ()) + (PAIR_EFFECTS if pair_effects else ())
        self._drift_per_event = 2 * math.pi / drift_period if drift_period else 0.0
        self._ad_lifetime = ad_lifetime
        self._ad_ages = self._world.integers(ad_lifetime or 1, size=_LIVE_ADS)
        self._users = users
        self._drawn = 0
        self.shift()

    def shift(self) -> None:
        """Changes the traffic abruptly: the same IDs go on arriving, with all their effects drawn anew."""
        self._salts = [self._world.integers(2**63, size=len(effect.fields)) for effect in self._effects]

    def draw(self, count: int) -> tuple[list[Record], np.ndarray]:
        """The next events as JSON-ready objects, and their true click probabilities."""
        table, ctr = self.draw_table(count)
        return table.to_pylist(), ctr

    def draw_with_truth(self, count: int, fault: SimulatedFault | None = None) -> list[Record]:
        """The same with each probability in its event. Configured as `logged_ctr`, it has the floor measured."""
        table, ctr = self.draw_table(count)
        events = table.append_column(TRUE_CTR, pa.array(ctr.round(6))).to_pylist()
        if fault:
            _spoil(events, fault, np.random.default_rng(self._drawn))
        return events

    def draw_columns(self, count: int) -> tuple[dict[str, TextColumn], np.ndarray]:
        """The same as text columns, which the encoder reads fastest."""
        table, ctr = self.draw_table(count)
        return {name: _text_column(table[name]) for name in table.column_names}, ctr

    def draw_table(self, count: int) -> tuple[pa.RecordBatch, np.ndarray]:
        """The same as Arrow columns, for writing to a file."""
        serials = np.arange(self._drawn, self._drawn + count)
        self._drawn += count
        user, country, device, site, position, ad_slot, cost, luck = self._traffic.random((count, 8)).T
        users, slots = _zipf(user, self._users), _zipf(ad_slot, _LIVE_ADS)
        users, slots, tiring = self._sessions.draw(slots) if self._sessions else (users, slots, 0.0)
        generations = (serials + self._ad_ages[slots]) // self._ad_lifetime if self._ad_lifetime else 0
        ids = {
            "user": users,
            "interest": users % _INTERESTS,
            "country": _zipf(country, _COUNTRIES),
            "device": _zipf(device, len(_DEVICES)),
            "site": _zipf(site, _SITES),
            "position": _zipf(position, _POSITIONS),
            "advertiser": slots % _ADVERTISERS,
            "ad": slots + generations * _LIVE_ADS,
        }
        prices = np.round(0.1 * 100**cost, 2)
        ctr = 1 / (1 + np.exp(-self._log_odds(ids, prices, serials) - tiring))
        columns = {"click": (luck < ctr).astype(np.int8), **ids, "price": prices}
        return pa.record_batch(columns | {"device": _DEVICES.take(ids["device"])}), ctr

    def _log_odds(self, ids: dict[str, np.ndarray], prices: np.ndarray, serials: np.ndarray) -> np.ndarray:
        log_odds = _BASE_LOG_ODDS + _POSITION_LOG_ODDS * ids["position"] + _PRICE_LOG_ODDS * np.log(prices)
        drift = (serials * self._drift_per_event % (2 * math.pi)).astype(np.float32)
        for effect, salts in zip(self._effects, self._salts, strict=True):
            phases = (phases_of(ids[field], salt) for field, salt in zip(effect.fields, salts, strict=True))
            log_odds += effect.strength * np.cos(sum(phases, drift))
        return log_odds


def logloss_floor(ctr: np.ndarray) -> float:
    """The expected logloss of the true probabilities, which no model beats but by luck."""
    return float(-np.mean(ctr * np.log(ctr) + (1 - ctr) * np.log1p(-ctr)))


def _zipf(uniform: np.ndarray, size: int) -> np.ndarray:
    """Ranks below `size`, each about as likely as 1 / rank."""
    return np.exp(uniform * math.log(size + 1)).astype(np.int64) - 1


def phases_of(ids: np.ndarray, salt: int) -> np.ndarray:
    """An angle for each ID, from the multiply-and-shift rounds of SplitMix64."""
    mixed = (ids ^ salt).view(np.uint64) * 0xBF58476D1CE4E5B9
    mixed ^= mixed >> 27
    mixed *= 0x94D049BB133111EB
    return (mixed >> 40).astype(np.float32) * np.float32(2 * math.pi / 2**24)


def _text_column(values: pa.Array) -> TextColumn:
    _, offsets, data = pc.cast(values, pa.string()).buffers()
    return TextColumn(np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int32, len(values) + 1))


def _spoil(events: list[Record], fault: SimulatedFault, random: np.random.Generator) -> None:
    rate = np.mean([event["click"] for event in events])
    for event, luck in zip(events, random.random(len(events)).tolist(), strict=True):
        match fault:
            case SimulatedFault.CLICKS_LOST:
                event["click"] = 0
            case SimulatedFault.HALF_CLICKS_LOST if luck < 0.5:
                event["click"] = 0
            case SimulatedFault.CLICKS_DOUBLED if luck * (1 - rate) < rate:
                event["click"] = 1
            case SimulatedFault.SITE_CLICKS_LOST if event["site"] == 0:
                event["click"] = 0
            case SimulatedFault.FIELD_EMPTIED:
                del event["country"]
            case SimulatedFault.FIELD_RESPELT:
                event["device"] = event["device"].upper()
