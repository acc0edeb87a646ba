from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from onnstream.model.errors import ConfigError
from onnstream.model.ranks.roll_call import take_roll
from tests.support.processes import wait_for


def test_a_rank_that_comes_before_rank_0_takes_nothing_from_an_earlier_start():
    store = dist.HashStore()
    with ThreadPoolExecutor() as threads:
        earlier = list(threads.map(lambda rank: take_roll(store, rank, 2, "cpu"), range(2)))
        earlier[0].set("address", "gone")
        answer = store.get(key := f"{store.get('roll call').decode()}/here/1")
        follower = threads.submit(take_roll, store, 1, 2, "cpu")
        wait_for(lambda: store.get(key) != answer)
        leaders = take_roll(store, 0, 2, "cpu")

    assert not follower.result().check(["address"])
    leaders.set("address", "new")
    assert follower.result().get("address") == b"new"


def test_every_rank_refuses_a_mix_of_devices():
    store = dist.HashStore()
    with ThreadPoolExecutor() as threads:
        ranks = [threads.submit(take_roll, store, rank, 3, kind) for rank, kind in enumerate(["cuda", "cuda", "cpu"])]
    for rank in ranks:
        with pytest.raises(ConfigError, match="rank 0 would learn on cuda, and rank 2 on cpu"):
            rank.result()
