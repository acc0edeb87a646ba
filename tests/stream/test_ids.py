from random import Random
from uuid import UUID

import numpy as np
import pytest

from onnstream.stream.ids import id_keys, keys_as_written

UUIDS = [UUID(bytes=Random(seed).randbytes(16)) for seed in range(50)] + [UUID(int=7)]
SPELLINGS = str, lambda uuid: uuid.hex, lambda uuid: uuid.hex.upper(), lambda uuid: f"{{{uuid}}}".upper()


def column(texts):
    return np.array(list(texts), object)


@pytest.mark.parametrize("beside", [[], ["x" * 32], ["short"]])
@pytest.mark.parametrize("spell", SPELLINGS)
def test_a_uuid_has_one_key_however_it_is_spelt_and_whatever_is_beside_it(spell, beside):
    keys = id_keys(column([*map(spell, UUIDS), *beside]))
    np.testing.assert_array_equal(keys, keys_as_written(column([*map(str, UUIDS), *beside])))


def test_any_other_id_keeps_its_letter_case():
    ids = column(["G" * 32, "g" * 32, "É" * 32])
    np.testing.assert_array_equal(id_keys(ids), keys_as_written(ids))
