"""Which rank owns which keys, and one rank's share of a checkpoint that any number of ranks wrote.

Each owns one range of keys, so a share comes from a few files, and from one where the number of ranks is the same.
"""

import numpy as np

from onnstream.model.state import CVR, CVR_LEARNER, Arrays, ModelSnapshot, part_of_rank

OWNER_BITS = 16  # the top ones of a key
_OF_EACH_ID, _OF_EACH_ROW = ("keys", "fields", "weights"), ("optimizer", "evidence", "last_seen")


def owners_of(tops: np.ndarray, ranks: int) -> np.ndarray:
    return (tops.astype(np.int64) * ranks) >> OWNER_BITS


def owners_of_keys(keys: np.ndarray, ranks: int) -> np.ndarray:
    return owners_of(keys >> np.uint64(64 - OWNER_BITS), ranks)


def _first_top(rank: int, ranks: int) -> int:
    return -(-(rank << OWNER_BITS) // ranks)


def share_of(checkpoint: ModelSnapshot, rank: int, ranks: int) -> ModelSnapshot:
    """As one rank alone would have written it. The first rank has the conversion model, and all of `learner`."""
    writers, parts = checkpoint.ranks, checkpoint.parts
    whole = {name: parts[name] for name in parts if name == "dense" or (name in (CVR, CVR_LEARNER) and not rank)}
    if writers == ranks == 1:
        return ModelSnapshot(checkpoint.definition, whole | {name: parts[name] for name in ("rows", "learner")})
    low, high = _first_top(rank, ranks), _first_top(rank + 1, ranks)
    first, last = owners_of(np.array([low, high - 1]), writers).tolist()
    files = [
        (parts[part_of_rank("rows", each)], parts[part_of_rank("learner", each)]) for each in range(first, last + 1)
    ]
    shared, evicted = len(files[0][0]["shared"]), 0
    pieces: list[Arrays] = [{name: files[0][1][name][:shared] for name in _OF_EACH_ROW}]
    for writer, (rows, learner) in enumerate(files, first):
        own = np.flatnonzero(owners_of_keys(rows["keys"], ranks) == rank)
        exact = rows | {"weights": learner.get("exact_weights", rows["weights"])}
        is_own = owners_of(learner["sightings"] >> (32 - OWNER_BITS), ranks) == rank
        pieces.append(
            {name: exact[name][own] for name in _OF_EACH_ID}
            | {name: learner[name][shared + own] for name in _OF_EACH_ROW}
            | {name: learner[name][is_own] for name in ("sighting_places", "sightings", "first_seen")}
        )
        if _first_top(writer, writers) >= low:  # so that just one rank takes this count over
            evicted += int(learner["admitted"][0]) - len(rows["keys"])
    joined = {name: _joined([piece[name] for piece in pieces if name in piece]) for name in pieces[-1]}
    rows = files[0][0] | {name: joined.pop(name) for name in _OF_EACH_ID}
    learner = files[0][1] | joined | {"admitted": np.array([len(rows["keys"]) + evicted])}
    rows.pop("evidence", None)  # the servers' copy, of the first file's rows alone
    learner.pop("exact_weights", None)
    return ModelSnapshot(checkpoint.definition, whole | {"rows": rows, "learner": learner})


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
