"""Each architecture against its equations, worked out with loops on a tiny case."""

import math
import statistics
from itertools import combinations

import numpy as np
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.scorer import ModelScorer
from tests.model.events import tiny_learner

FEATURES = FeatureSettings(label="y", categorical=["a", "b"], scaled=["c"], multi_valued=["d"])
FIELDS = FEATURES.fields
EVENTS = [{"y": n % 2, "a": n % 3, "b": n % 2, "c": n / 4 - 0.6, "d": [n % 2, 2, 3][: 1 + n % 3]} for n in range(6)]
UNIT = statistics.geometric_mean(abs(event["c"]) for event in EVENTS)
BATCH = Encoder(FEATURES).encode_records(EVENTS).batch


class ByHand:
    """A learner with random weights, read through its snapshot's own description."""

    def __init__(self, kernels="reference", **model):
        table, model = {"admit_after": 1, "served_rows": "float32"}, {"preset": "online", "hidden": (8, 6)} | model
        size = 4 if kernels == "fused" else 3  # each size has kernels of its own to compile
        self.learner = tiny_learner(FEATURES, table, {"kernels": kernels}, embedding_dim=size, **model)
        self.learner.learn(BATCH)
        self.snapshot = self.learner.export("checkpoint")
        self.dense, rows = self.snapshot.parts["dense"], self.snapshot.parts["rows"]
        random = np.random.default_rng(0)
        for name, array in (self.dense | {"rows": rows["weights"]}).items():
            if array.dtype == np.float32 and name not in ("product_share", "level_offset"):
                array[:] = (
                    random.uniform(0.5, 1.5, array.shape) if "var" in name else random.normal(0, 0.5, array.shape)
                )
        self.learner.restore(self.snapshot)
        self.rows = dict(zip(rows["keys"].tolist(), rows["weights"].astype(float), strict=True))

    def row(self, event, field):
        one = BATCH[event : event + 1]
        if field == "d":
            return sum(self.rows[key] for key in one.bag_keys.tolist()) / len(one.bag_keys)
        return self.rows[int(one.keys[0, FIELDS.index(field)])] * (EVENTS[event]["c"] / UNIT if field == "c" else 1)

    def e(self, event, field, *operation):
        """The embedding of a field for one operation: the paper's map gamma."""
        start = 0
        for *name, size in self.snapshot.definition["layout"]["row"][field]:
            if name in (["all"], list(operation)):
                return self.row(event, field)[start : start + size]
            start += size
        raise KeyError(operation)

    def copies(self, event):
        return [number for field in FIELDS for number in self.e(event, field, "copy")]  # equation 1

    def products(self, event, operation="inner"):
        products = []  # equation 2
        for pair, (i, j) in enumerate(combinations(FIELDS, 2)):
            left, right = self.e(event, i, operation, j), self.e(event, j, operation, i)
            size = range(len(left))
            if operation == "inner":
                products.append(sum(left[k] * right[k] for k in size))  # equation 3
            elif operation == "outer":
                matrix = self.dense["operations.pairwise.outer.matrix"][pair]
                products.append(sum(matrix[k, m] * left[k] * right[m] for k in size for m in size))
            else:
                hidden, output = (self.dense[f"operations.pairwise.subnetwork.{n}"][pair] for n in ("hidden", "output"))
                products.append(sum(output[k] * max(0, np.r_[left, right] @ hidden[:, k]) for k in size))
        return products

    def linear(self, event):
        return sum(self.row(event, field)[-1] for field in FIELDS)

    def layers(self, x, first_term=0.0, norm=lambda layer, x: x):
        for layer in range(3):
            weight, bias = self.dense[f"layers.{layer}.weight"], self.dense[f"layers.{layer}.bias"]
            x = norm(layer, x)
            x = [sum(x[k] * weight[k, unit] for k in range(len(x))) + bias[unit] for unit in range(len(bias))]
            x = np.maximum(0, np.add(x, first_term if layer == 0 else 0)) if layer < 2 else x[0]  # equations 4 to 6
        return x

    def batch_norm(self, layer, x):
        mean, var, scale, shift = (
            self.dense[f"layers.{layer}.batch_norm.{name}"]
            for name in ("running_mean", "running_var", "weight", "bias")
        )
        return [(x[k] - mean[k]) / math.sqrt(var[k] + 1e-5) * scale[k] + shift[k] for k in range(len(x))]

    def assert_logits(self, logit_of):
        expected = [1 / (1 + math.exp(-logit_of(event) - self.dense["level"][0])) for event in range(len(EVENTS))]
        assert np.std(expected) > 1e-3
        np.testing.assert_allclose(self.learner.score(BATCH), expected, atol=1e-5)
        np.testing.assert_allclose(ModelScorer(self.snapshot).score(BATCH).ctr, expected, atol=1e-5)


def paper(**model):
    return ByHand(preset="paper", **model)


@pytest.mark.parametrize("kernels", ["reference", "fused"])
def test_onn_follows_equations_1_to_6(kernels):
    m = paper(kernels=kernels)
    m.assert_logits(lambda n: m.layers(m.copies(n) + m.products(n), norm=m.batch_norm))


@pytest.mark.parametrize("kernels", ["reference", "fused"])
def test_online_adds_a_linear_term_and_the_products(kernels):
    m = ByHand(kernels)
    m.assert_logits(lambda n: m.layers(m.copies(n) + m.products(n)) + m.linear(n) + sum(m.products(n)) / 2)


def test_a_step_follows_the_gradient_of_equation_7():
    m = paper(norm="none")

    m.learner.learn(BATCH)
    learned = m.learner.export("checkpoint")
    level = learned.parts["dense"]["level"][0]  # the bias moves first

    def loss():
        ctr = [1 / (1 + math.exp(-m.layers(m.copies(n) + m.products(n)) - level)) for n in range(6)]
        return sum(-e["y"] * math.log(p) - (1 - e["y"]) * math.log(1 - p) for e, p in zip(EVENTS, ctr, strict=True))

    before, after = (s.parts["learner"]["optimizer"][len(FIELDS) :] for s in (m.snapshot, learned))
    gradients = (after - 0.9 * before) / 0.1  # Adam's first moment comes first in a row's state
    assert np.abs(gradients).max() > 0.01
    for row, gradient in zip(m.rows.values(), gradients, strict=True):
        for at in range(len(row)):
            base = loss()
            row[at] += 1e-6
            assert (loss() - base) / 1e-6 == pytest.approx(gradient[at], abs=1e-3)
            row[at] -= 1e-6


@pytest.mark.parametrize("architecture", ["onn", "pnn"])
@pytest.mark.parametrize("operations", [("inner",), ("outer",), ("subnetwork",), ("inner", "outer")], ids="+".join)
def test_operations(architecture, operations):
    m = paper(norm="none", architecture=architecture, operations=operations)
    m.assert_logits(lambda n: m.layers(m.copies(n) + [p for operation in operations for p in m.products(n, operation)]))


def test_embedding_sizes_for_each_field_and_pair():
    m = paper(norm="none", field_dims={"a": 5, "b": 2}, pair_dims=[("c", "a", 4)])
    assert [len(m.e(0, "a", *op)) for op in (["copy"], ["inner", "b"], ["inner", "c"], ["inner", "d"])] == [5, 2, 4, 3]
    m.assert_logits(lambda n: m.layers(m.copies(n) + m.products(n)))


def test_linear():
    m = paper(architecture="linear")
    m.assert_logits(m.linear)


@pytest.mark.parametrize(("architecture", "width"), [("fm", 4), ("ffm", 10)])
def test_factorisation_machines_follow_equations_8_and_9(architecture, width):
    m = paper(architecture=architecture)
    assert len(m.row(0, "a")) == width
    m.assert_logits(lambda n: m.linear(n) + sum(m.products(n)))


def test_dnn():
    m = paper(norm="none", architecture="dnn")
    m.assert_logits(lambda n: m.layers(m.copies(n)))


def test_deepfm():
    m = paper(norm="none", architecture="deepfm")
    m.assert_logits(lambda n: m.layers(m.copies(n)) + m.linear(n) + sum(m.products(n)))


def test_ipnn_weighs_all_inner_products_with_a_factorised_matrix():
    m = paper(norm="none", architecture="ipnn")
    theta = dict(zip(FIELDS, m.dense["operations.factors"], strict=True))

    def product_signal(n):
        return sum(theta[i] * theta[j] * (m.e(n, i) @ m.e(n, j)) for i in FIELDS for j in FIELDS)

    m.assert_logits(lambda n: m.layers(m.copies(n), product_signal(n)))


def test_opnn_takes_the_sum_of_all_outer_products():
    m = paper(norm="none", architecture="opnn")
    m.assert_logits(
        lambda n: m.layers([*m.copies(n), *sum(np.outer(m.e(n, i), m.e(n, j)) for i in FIELDS for j in FIELDS).ravel()])
    )
