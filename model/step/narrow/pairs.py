"""ONN's copies and products for one event, and their gradients. The event's rows are read where they lie.

Each takes the addresses of the rows, and of some that the next event needs. Those are fetched a few at a time between
the products, since a burst of fetches would stall.
"""

import numpy as np

from onnstream.model.kernels import fours, simd
from onnstream.model.kernels.compiling import part
from onnstream.model.kernels.simd import FLOAT_BYTES, address_of, load, store

ONE = np.float32(1)


@part
def extract(
    vector: np.ndarray, rows: np.ndarray, coming: np.ndarray, width: int, inputs: int, share: np.float32
) -> np.float32:
    """Writes the inputs, and returns the part of the logit that passes through no layer."""
    fields, step = len(rows), simd.size_of(vector) * FLOAT_BYTES
    pairs, last, linear = fields * (fields - 1) // 2, fields - fours.AT_ONCE, np.float32(0)
    products = inputs + fields * step + pairs * FLOAT_BYTES
    for left in range(fields - 1, -1, -1):  # backwards, since the last eight may spill over the fields before
        own, products = rows[np.uint64(left)], products - (fields - 1 - left) * FLOAT_BYTES
        by_partner = products - (left + 1) * FLOAT_BYTES
        if not left & 1 and left >> 1 < len(coming):
            simd.prefetch_floats(coming[np.uint64(left >> 1)], width + 15)
        if simd.size_of(vector) == fours.SIZE and last >= 0:
            for first in range(left + 1, fields, fours.AT_ONCE):
                right = min(first, last)
                partners = address_of(rows) + right * rows.itemsize
                fours.dots(by_partner + right * FLOAT_BYTES, own + right * step, partners, left * step)
        else:
            for right in range(left + 1, fields):
                product = simd.dot(vector, own + right * step, rows[np.uint64(right)] + left * step)
                store(by_partner + right * FLOAT_BYTES, product)
    for field in range(fields):
        simd.set_scaled(vector, inputs + field * step, ONE, rows[field] + field * step)
        if width * FLOAT_BYTES > fields * step:
            linear += load(rows[field] + fields * step)
    return linear + share * simd.total(products, pairs)


@part
def add_gradients(
    vector: np.ndarray,
    rows: np.ndarray,
    coming: np.ndarray,
    width: int,
    gradients: np.ndarray,
    slopes: int,
    slope: np.float32,
    share: np.float32,
) -> None:
    """From the slopes of the inputs, which it uses up, and that of the logit."""
    fields, step = len(rows), simd.size_of(vector) * FLOAT_BYTES
    product = slopes + fields * step
    for pair in range(fields * (fields - 1) // 2):
        store(product + pair * FLOAT_BYTES, load(product + pair * FLOAT_BYTES) + share * slope)
    for left in range(fields):
        own, to_own = rows[left], gradients[left]
        if left < len(coming):
            simd.prefetch_floats(coming[left], width + 15)
        simd.add_scaled(vector, to_own + left * step, ONE, slopes + left * step)
        if width * FLOAT_BYTES > fields * step:
            store(to_own + fields * step, load(to_own + fields * step) + slope)
        for right in range(left + 1, fields):
            scale, other, to_other = load(product), rows[np.uint64(right)], gradients[np.uint64(right)]
            simd.add_scaled(vector, to_own + right * step, scale, other + left * step)
            simd.add_scaled(vector, to_other + left * step, scale, own + right * step)
            product += FLOAT_BYTES
