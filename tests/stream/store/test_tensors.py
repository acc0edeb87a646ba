import numpy as np
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

from onnstream.stream.store.tensors import encode_arrays, map_arrays

DTYPES = st.sampled_from(["?", "u1", "u4", "u8", "i4", "i8", "f2", "f4", "f8"])
ARRAYS = np_st.arrays(DTYPES, np_st.array_shapes(min_dims=0, min_side=0)).map(np.transpose)


@settings(max_examples=50)
@given(arrays=st.dictionaries(st.text(min_size=1), ARRAYS, max_size=5))
def test_any_arrays_come_back_through_our_reader_and_the_safetensors_library(tmp_path_factory, arrays):
    path = tmp_path_factory.mktemp("arrays") / "part.safetensors"
    path.write_bytes(b"".join(encode_arrays(arrays)))
    for loaded in (map_arrays(path), safetensors.numpy.load_file(path)):
        assert loaded.keys() == arrays.keys()
        for name, array in arrays.items():
            np.testing.assert_array_equal(loaded[name], array, strict=True)
    assert all(array.flags.aligned and not array.flags.writeable for array in map_arrays(path).values())
