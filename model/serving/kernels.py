"""A server's embedding work, on one thread, reading rows by address so that none is copied."""

import numpy as np

from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import kernel, part, summing_part
from onnstream.model.kernels.simd import FLOAT_BYTES, address_of
from onnstream.model.serving.rows import IS_HALF, REMOVED


@part
def _as_floats(address: int, scratch: np.ndarray) -> int:
    """Where a row lies as float32: in its own place, or else in the scratch row."""
    if not address & IS_HALF:
        return address
    simd.widen(address_of(scratch), address - IS_HALF, len(scratch))
    return address_of(scratch)


@kernel
def settle_unknown(
    addresses: np.ndarray, keys: np.ndarray, field_starts: np.ndarray, shared: np.ndarray, missing_keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Points keys that have no row at their field's shared one, and counts each field's unknown and missing values."""
    unknown, missing = np.zeros(len(shared), np.int64), np.zeros(len(shared), np.int64)
    for field in range(len(shared)):
        for at in range(field_starts[field], field_starts[field + 1]):
            missing[field] += keys[at] == missing_keys[field]
            if addresses[at] <= REMOVED:
                addresses[at] = shared[field]
                unknown[field] += keys[at] != missing_keys[field]
    return unknown, missing


@kernel
def gather(addresses: np.ndarray, rows: np.ndarray) -> None:
    for row, address in enumerate(addresses):
        source = _as_floats(np.int64(address), rows[row])
        for at in range(rows.shape[1]):
            rows[row, at] = simd.load(source + at * FLOAT_BYTES)


@kernel
def pool(addresses: np.ndarray, weights: np.ndarray, counts: np.ndarray, pooled: np.ndarray, cells: np.ndarray) -> None:
    """Writes to `cells`, for each count, the address of the weighted sum of that many of the rows.

    A sum is put in `pooled`, unless it is one row as it stands, or the same as the sum before it. So a value that all
    events share has one address, and is taken for context.
    """
    first = used = 0
    scratch = np.empty(pooled.shape[1], np.float32)
    for cell, count in enumerate(counts):
        is_repeat = cell > 0 and count == counts[cell - 1]
        for term in range(first, first + count if is_repeat else 0):
            is_repeat &= addresses[term] == addresses[term - count] and weights[term] == weights[term - count]
        if is_repeat:
            cells[cell] = cells[cell - 1]
        elif count == 1 and weights[first] == 1:
            cells[cell] = addresses[first]
        else:
            total = pooled[used]
            for at in range(len(total)):
                total[at] = 0
            for term in range(first, first + count):
                address, weight = _as_floats(np.int64(addresses[term]), scratch), weights[term]
                simd.prefetch_floats(np.int64(addresses[min(term + 1, len(addresses) - 1)]), min(len(total), 64))
                for at in range(len(total)):
                    total[at] += weight * simd.load(address + at * FLOAT_BYTES)
            cells[cell], used = address_of(total), used + 1
        first += count


@part
def extract_event(vector: np.ndarray, rows: np.ndarray, copied: np.ndarray, pairs: np.ndarray, out: np.ndarray) -> None:
    """Writes the copies of some fields, then the products of some pairs. `rows` has each field's row's address."""
    step = simd.size_of(vector) * FLOAT_BYTES
    for at, field in enumerate(copied):
        simd.set_scaled(vector, address_of(out) + at * step, 1.0, rows[field] + field * step)
    products = out[len(copied) * simd.size_of(vector) :]
    for at in range(len(pairs)):
        left, right = pairs[at, 0], pairs[at, 1]
        products[at] = simd.dot(vector, rows[left] + right * step, rows[right] + left * step)


@summing_part
def _total(numbers: np.ndarray) -> np.float32:
    total = np.float32(0)
    for at in range(len(numbers)):
        total += numbers[at]
    return total


@part
def _pick_inputs(
    is_context: np.ndarray, wanted: bool, dim: int, copied: np.ndarray, pairs: np.ndarray, places: np.ndarray
) -> tuple[int, int]:
    fields = len(is_context)
    copies = products = 0
    for field in range(fields):
        if is_context[field] == wanted:
            copied[copies] = field
            for lane in range(dim):
                places[copies * dim + lane] = field * dim + lane
            copies += 1
    place = fields * dim
    for left in range(fields):
        for right in range(left + 1, fields):
            if (is_context[left] and is_context[right]) == wanted:
                pairs[products, 0], pairs[products, 1], places[copies * dim + products] = left, right, place
                products += 1
            place += 1
    return copies, products


@kernel
def extract_apart(
    vector: np.ndarray, cells: np.ndarray, width: int, product_share: float, level: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Takes the addresses of the rows, [fields, events]. The context is the fields with one row in all events.

    Returns the context's inputs, with zeros at the other places; those places; each event's inputs there; and the
    part of each logit that passes through no layer.
    """
    fields, events = cells.shape
    dim, pair_count = simd.size_of(vector), fields * (fields - 1) // 2
    is_context = np.ones(fields, np.bool_)
    rows, scratch = np.empty(fields, np.int64), np.empty((fields, width), np.float32)
    for field in range(fields):
        simd.prefetch_floats(np.int64(cells[field, 0]), width // 2)
        for event in range(events):
            is_context[field] &= cells[field, event] == cells[field, 0]
    for field in range(fields):
        rows[field] = _as_floats(np.int64(cells[field, 0]), scratch[field])

    copied, pairs = np.empty(fields, np.uint32), np.empty((pair_count, 2), np.uint32)
    places, context = np.empty(fields * dim + pair_count, np.int64), np.zeros(fields * dim + pair_count, np.float32)
    copies, products = _pick_inputs(is_context, np.bool_(True), dim, copied, pairs, places)
    found = np.empty(copies * dim + products, np.float32)
    extract_event(vector, rows, copied[:copies], pairs[:products], found)
    for at in range(len(found)):
        context[places[at]] = found[at]
    shortcut = np.full(events, level + product_share * _total(found[copies * dim :]), np.float32)

    copies, products = _pick_inputs(is_context, np.bool_(False), dim, copied, pairs, places)
    others = np.empty((events, copies * dim + products), np.float32)
    for event in range(events):
        for field in copied[:copies]:  # the next event's rows arrive while this one is worked out
            ahead = np.int64(cells[field, min(event + 1, events - 1)])
            simd.prefetch_floats(ahead, width >> (ahead & IS_HALF))
            rows[field] = _as_floats(np.int64(cells[field, event]), scratch[field])
        extract_event(vector, rows, copied[:copies], pairs[:products], others[event])
        shortcut[event] += product_share * _total(others[event, copies * dim :])
        if width > fields * dim:
            for field in range(fields):
                shortcut[event] += simd.load(rows[field] + (width - 1) * FLOAT_BYTES)
    return context.reshape(1, -1), places[: others.shape[1]], others, shortcut


@kernel
def probabilities(logits: np.ndarray, bound: float) -> np.ndarray:
    for at in range(len(logits)):
        logits[at] = 1 / (1 + np.exp(-min(max(logits[at], -bound), bound)))
    return logits
