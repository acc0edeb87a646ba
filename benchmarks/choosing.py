"""The share of an oracle's clicks that each policy gets in simulated markets, and how often two spreads hold the truth.

All policies meet the same users with the same luck. A line for each market goes to standard error.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.choosing_ours import AD_GROUPS, SpreadCoverage, served_policy
from benchmarks.choosing_peers import BEST_COUNTS, BEST_TEMPERED, BEST_VOWPAL, CountPolicy, VowpalPolicy
from benchmarks.choosing_trial import KINDS, run_trial
from benchmarks.measuring import print_table
from onnstream.stream.simulator.market import CHOSEN
from onnstream.stream.simulator.scoreboard import Scoreboard

POLICIES = {
    "choose": "`/choose`",
    "top": "the top score",
    "counts": "Thompson sampling on counts",
    "tempered": "the same at half the spread",
    "vowpal": "Vowpal Wabbit",
}
_BASELINES = {"counts": "against counts", "top": "against the top score"}


def one_market(policy: str, kind: str, seed: int, coverage: SpreadCoverage, options: argparse.Namespace) -> Scoreboard:
    market, remark = KINDS[kind].market(seed), ""
    with tempfile.TemporaryDirectory() as folder:
        if policy in ("choose", "top"):
            measured = coverage if policy == "choose" else None
            with served_policy(market, Path(folder), measured, options.exploration) as ours:
                board = run_trial(market, ours, seed, options.impressions)
            remark = f", held at {ours.held} refreshes" * bool(ours.held)
        elif policy == "vowpal":
            settings = BEST_VOWPAL[kind]._replace(arguments=options.vowpal or BEST_VOWPAL[kind].arguments)
            board = run_trial(market, VowpalPolicy(market, settings, seed, Path(folder)), seed, options.impressions)
        else:
            prior = (BEST_COUNTS if policy == "counts" else BEST_TEMPERED)[kind]
            board = run_trial(market, CountPolicy(market, prior, seed), seed, options.impressions)
    print(f"{kind} {policy} {seed}: {board.share_of_oracle:.1%}, {board.good_new_ads()}{remark}", file=sys.stderr)
    return board


def _shares(boards: list[Scoreboard]) -> np.ndarray:
    return np.array([100 * board.share_of_oracle for board in boards])


def _difference(boards: list[Scoreboard], baseline: list[Scoreboard]) -> str:
    """In points, with the standard error over the markets."""
    if boards is baseline:
        return ""
    gains = _shares(boards) - _shares(baseline)
    return f"{gains.mean():+.1f}" + (f" ± {gains.std(ddof=1) / len(gains) ** 0.5:.1f}" if len(gains) > 1 else "")


def _row(boards: list[Scoreboard], baselines: list[list[Scoreboard]]) -> list[str]:
    arrived, untried, never_shown = np.sum([board.good_new_ads() for board in boards], axis=0)
    return [
        f"{_shares(boards).mean():.1f} %",
        f"{_shares(boards).min():.1f} %",
        *(_difference(boards, baseline) for baseline in baselines),
        *(f"{count} of {arrived}" if arrived else "" for count in (untried, never_shown)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--seeds", type=int, default=12, help="the number of markets of each kind")
    parser.add_argument("--first-seed", type=int, default=0, help="the peers were tuned on those from 1000")
    parser.add_argument("--impressions", type=int, default=CHOSEN, help="after the warm-up")
    parser.add_argument("--exploration", type=float, help="the server's, in place of its default")
    parser.add_argument("--vowpal", metavar="ARGUMENTS", help="in place of the best that were found")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    baselines, rows, covered = [name for name in _BASELINES if name in options.policies], [], []
    for kind in options.kinds:
        coverage, title = SpreadCoverage(), KINDS[kind].title
        boards = {
            policy: [one_market(policy, kind, seed, coverage, options) for seed in seeds] for policy in options.policies
        }
        rows += [[title, POLICIES[name], *_row(own, [boards[b] for b in baselines])] for name, own in boards.items()]
        pairs, within = coverage.pairs, coverage.within
        covered.append([title, *(f"{100 * within[g] / pairs[g]:.1f} %" if pairs[g] else "" for g in AD_GROUPS)])
    header = ["market", "policy", "of an oracle's clicks", "least", *map(_BASELINES.get, baselines)]
    print_table([*header, "good new ads untried", "never shown"], rows)
    if "choose" in options.policies:
        print_table(["true log odds within two spreads", *AD_GROUPS], covered)


if __name__ == "__main__":
    main()
