"""A server's embedding work, on one thread, reading rows by address so that none is copied."""

import numpy as np

from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import inlined_part, kernel, part
from onnstream.model.kernels.simd import FLOAT_BYTES, address_of
from onnstream.model.serving.passes import END_ROW, FIRST_ROW, INPUTS, PLACES
from onnstream.model.serving.rows import IS_HALF, REMOVED

_AHEAD = 2  # events: their rows arrive while the one at hand is worked out


@part
def _as_floats(address: int, scratch: np.ndarray) -> int:
    """Where a row lies as float32: in its own place, or else in the scratch row."""
    if not address & IS_HALF:
        return address
    simd.widen(address_of(scratch), address - IS_HALF, len(scratch))
    return address_of(scratch)


@kernel
def settle_unknown(
    addresses: np.ndarray,
    keys: np.ndarray,
    field_starts: np.ndarray,
    shared: np.ndarray,
    missing_keys: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Points keys that have no row at their field's shared one, and counts each field's unknown and missing values."""
    for field in range(len(shared)):
        unknown = missing = 0
        for at in range(np.uint64(field_starts[field]), np.uint64(field_starts[field + 1])):
            missing += keys[at] == missing_keys[field]
            if addresses[at] <= REMOVED:
                addresses[at] = shared[field]
                unknown += keys[at] != missing_keys[field]
        counts[0, field], counts[1, field] = unknown, missing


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


@inlined_part
def _extract_event(vector: np.ndarray, rows: np.ndarray, picks: np.ndarray, copies: int, out: np.ndarray) -> np.float32:
    """Writes the copies of some fields, then the products of some pairs, and returns the sum of those products.

    `rows` has each field's row's address, and `picks` is from `_pick_inputs`.
    """
    dim = simd.size_of(vector)
    step, products = dim * FLOAT_BYTES, out[copies * dim : copies * dim + len(picks) - copies]
    for at in range(copies):
        field = picks[at, 0]
        simd.set_scaled(vector, address_of(out) + at * step, 1.0, rows[field] + field * step)
    pairs = picks[copies:]
    for at in range(len(pairs)):
        left, right = pairs[at, 0], pairs[at, 1]
        products[at] = simd.dot(vector, rows[left] + right * step, rows[right] + left * step)
    return simd.total(address_of(products), len(products))


@part
def _pick_inputs(is_context: np.ndarray, wanted: bool, dim: int, picks: np.ndarray, places: np.ndarray) -> int:
    """Lists the fields to be copied and then the pairs, of the context or of the rest. Returns the count of fields."""
    fields, copies = len(is_context), 0
    for field in range(fields):
        if is_context[field] == wanted:
            picks[copies, 0] = field
            for lane in range(dim):
                places[copies * dim + lane] = field * dim + lane
            copies += 1
    place, products = fields * dim, 0
    for left in range(fields):
        for right in range(left + 1, fields):
            if (is_context[left] and is_context[right]) == wanted:
                picks[copies + products, 0], picks[copies + products, 1] = left, right
                places[copies * dim + products] = place
                products += 1
            place += 1
    return copies


@kernel
def plan_passes(cells: np.ndarray, bounds: np.ndarray, dim: int, is_context: np.ndarray, passes: np.ndarray) -> int:
    """Takes the addresses of the rows, [fields, events], and the bounds of passes over those events, none empty.

    Returns the most inputs that an event has of its own. A pass shares its places with a like one before it.
    """
    fields, widest = len(cells), 0
    for each in range(len(passes)):
        first, end, shared, is_like_last = bounds[each], bounds[each + 1], 0, each > 0
        for field in range(fields):
            event = first + 1
            while event < end and cells[field, event] == cells[field, first]:
                event += 1
            is_context[each, field] = event == end
            shared += event == end
            is_like_last = is_like_last and is_context[each, field] == is_context[each - 1, field]
        own = (fields - shared) * dim + (fields * (fields - 1) - shared * (shared - 1)) // 2
        passes[each, FIRST_ROW], passes[each, END_ROW], passes[each, INPUTS] = first, end, own
        passes[each, PLACES] = passes[each - 1, PLACES] if is_like_last else each
        widest = own if own > widest else widest
    return widest


@kernel
def extract_apart(
    vector: np.ndarray,
    cells: np.ndarray,
    is_context: np.ndarray,
    contexts: np.ndarray,
    passes: np.ndarray,
    places: np.ndarray,
    others: np.ndarray,
    widened: np.ndarray,
    picks: np.ndarray,
    product_share: float,
    shortcut: np.ndarray,
) -> None:
    """Fills in the LayerInputs of planned passes, and the part of each logit that passes through no layer.

    `contexts` must hold zeros. The last row of it and the last two of `places` are scratch, and so are `widened`,
    [fields, a row's width], and `picks`, [2, fields and pairs, 2].
    """
    (fields, events), dim, width = cells.shape, simd.size_of(vector), widened.shape[1]
    found, context_places, rows = contexts[-1], places[-1], places[-2]
    linear = (width - 1) * FLOAT_BYTES if width > fields * dim else 0  # a linear weight's place in a row
    shared = own = 0
    for each in range(len(passes)):
        first, end = passes[each, FIRST_ROW], passes[each, END_ROW]
        if passes[each, PLACES] == each:
            shared = _pick_inputs(is_context[each], np.bool_(True), dim, picks[0], context_places)
            own = _pick_inputs(is_context[each], np.bool_(False), dim, picks[1], places[each])
        common = np.float32(0)
        for field in range(fields):  # the next pass's rows arrive while this one is worked out
            ahead = np.int64(cells[field, end if end < events else first])
            simd.prefetch_floats(ahead, width >> (ahead & IS_HALF))
            if is_context[each, field]:
                rows[field] = _as_floats(np.int64(cells[field, first]), widened[field])
                common += simd.load(rows[field] + linear) if linear else np.float32(0)
        of_context = picks[0, : shared * (shared + 1) // 2]
        common += np.float32(product_share) * _extract_event(vector, rows, of_context, shared, found)
        for at in range(len(found) - passes[each, INPUTS]):
            contexts[each, np.uint64(context_places[at])] = found[at]

        of_event = picks[1, : picks.shape[1] - len(of_context)]
        for event in range(first, end):
            logit = common
            for at in range(own):
                field = of_event[at, 0]
                ahead = np.int64(cells[field, event + _AHEAD if event + _AHEAD < events else event])
                simd.prefetch_floats(ahead, width >> (ahead & IS_HALF))
                rows[field] = _as_floats(np.int64(cells[field, event]), widened[field])
                logit += simd.load(rows[field] + linear) if linear else np.float32(0)
            shortcut[event] = logit + product_share * _extract_event(vector, rows, of_event, own, others[event])


@kernel
def probabilities(logits: np.ndarray, bound: float) -> np.ndarray:
    for at in range(len(logits)):
        logits[at] = 1 / (1 + np.exp(-min(max(logits[at], -bound), bound)))
    return logits
