"""The policies that /choose is measured against: Thompson sampling on counts, and Vowpal Wabbit's bandits."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.choosing_trial import KINDS, MOST_ADS, Showings
from onnstream.stream.simulator.market import CONTEXTS, Market

_DRAWS = 2000
_SHARED = [
    f"shared |P {publisher} |L {slot} |D {device} |S {segment}\n" for publisher, slot, device, segment in CONTEXTS
]


class CountSettings(NamedTuple):
    prior_clicks: float  # the weight of the prior, whose mean is the rate of a random choice
    boldness: float = 1.0  # the share of the posterior's deviation that is drawn


class CountPolicy:
    """A beta posterior for each ad."""

    def __init__(self, market: Market, settings: CountSettings, seed: int) -> None:
        self._clicks = np.full(MOST_ADS, float(settings.prior_clicks))
        self._showings = self._clicks / market.random_ctr
        self._sharpness, self._random = settings.boldness**-2, np.random.default_rng([seed, 3])

    def propensities(self, ads: np.ndarray) -> np.ndarray:
        clicks, showings = self._sharpness * self._clicks[ads], self._sharpness * self._showings[ads]
        winners = self._random.beta(clicks, showings - clicks, (_DRAWS, len(ads))).argmax(axis=1)
        return np.tile(np.bincount(winners, minlength=len(ads)) / _DRAWS, (len(CONTEXTS), 1))

    def learn(self, showings: Showings) -> None:
        self._clicks += np.bincount(showings.ads, showings.clicks, MOST_ADS)
        self._showings += np.bincount(showings.ads, minlength=MOST_ADS)


class VowpalSettings(NamedTuple):
    arguments: str  # the namespaces are Publisher, sLot, Device, Segment, Campaign and Ad
    kept: float  # the share of the unclicked impressions that it learns, unweighted

    @property
    def costs(self) -> tuple[int, int]:
        """Of a click, and of none."""
        return (-1, 1) if "logistic" in self.arguments else (0, 1)


class VowpalPolicy:
    """`--cb_explore_adf` through its native driver, which resumes from a file at each refresh.

    Its default update reads only the ad that was shown, so the others are left out of the examples that it learns.
    That multiplies every weight by 20, which the search for a learning rate takes in. With `--clip_p 1`, no
    example is weighted by its propensity.
    """

    def __init__(self, market: Market, settings: VowpalSettings, seed: int, folder: Path) -> None:
        self._market, self._settings, self._random = market, settings, np.random.default_rng([seed, 3])
        self._data, self._model, self._answers = (folder / name for name in ("data", "model", "answers"))
        self._model.unlink(missing_ok=True)
        # A feature of the context moves all ads alike, unless it is crossed with theirs or adds to a bonus.
        is_all_asked = re.search(r"--rnd|-q \S*[PLD:]", settings.arguments)
        self._asked_as = np.arange(len(CONTEXTS)) if is_all_asked else CONTEXTS[:, -1]

    def propensities(self, ads: np.ndarray) -> np.ndarray:
        offered, asked = "".join(self._lines_of(ads)), self._asked_as.max() + 1
        self._run("".join(f"{shared}{offered}\n" for shared in _SHARED[:asked]), "-t", "-p", str(self._answers))
        pairs = np.array(re.split(r"[:,\s]+", self._answers.read_text().strip()), float).reshape(asked, len(ads), 2)
        return np.take_along_axis(pairs[..., 1], pairs[..., 0].argsort(axis=1), axis=1)[self._asked_as]

    def learn(self, showings: Showings) -> None:
        is_kept = showings.clicks | (self._random.random(len(showings.ads)) < self._settings.kept)
        contexts, ads, propensities, clicks = (column[is_kept] for column in showings)
        costs = np.where(clicks, *self._settings.costs)
        rows = zip(contexts.tolist(), costs.tolist(), propensities.tolist(), self._lines_of(ads), strict=True)
        examples = (f"{_SHARED[context]}0:{cost}:{chance:.4g} {ad}\n" for context, cost, chance, ad in rows)
        self._run("".join(examples), "-f", str(self._model))

    def _lines_of(self, ads: np.ndarray) -> list[str]:
        return [f"|C c{campaign} |A a{ad}\n" for campaign, ad in self._market.fields_of_ads(ads).tolist()]

    def _run(self, examples: str, *options: str) -> None:
        from vowpalwabbit import Workspace

        self._data.write_text(examples)
        start = ["-i", str(self._model)] if self._model.exists() else ["-b", "16"]
        fixed = ["--quiet", "--cb_explore_adf", "--hash", "all", "-d", str(self._data)]
        Workspace(arg_list=[*fixed, *start, *self._settings.arguments.split(), *options]).finish()


# By kind of market, the best of those that docs/benchmarks.md lists, on seeds from 1000.
BEST_COUNTS = dict.fromkeys(KINDS, CountSettings(2)) | {"still": CountSettings(8)}
BEST_TEMPERED = dict.fromkeys(KINDS, CountSettings(0.5, 0.5))
_SOFTMAX = "-q SC --clip_p 1 --softmax --lambda"
BEST_VOWPAL = {
    "usual": VowpalSettings(f"{_SOFTMAX} 8 --loss_function logistic -l 0.7 --initial_weight -0.5", 0.05),
    "rich": VowpalSettings(f"{_SOFTMAX} 75 -l 0.05", 0.25),
    "still": VowpalSettings(f"{_SOFTMAX} 300 -l 0.025", 0.05),
    "rich-still": VowpalSettings(f"{_SOFTMAX} 200 -l 0.05", 0.25),
}
