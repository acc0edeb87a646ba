"""Holds a fused back end equal to the reference. With no GPU, the Triton kernels are interpreted, and compiled."""

import os
import sys

import numpy as np
import torch
from torch.testing import assert_close

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.network.layout import Layout
from onnstream.model.settings import ModelSettings, TableSettings
from onnstream.model.step.backends.reference import ReferenceBackend
from onnstream.model.step.runners import WaitingRunner
from onnstream.model.table import evidence
from onnstream.model.table.plan import GROUPS, PlanSize
from onnstream.model.table.rows import Rows
from onnstream.model.table.table import IdTable
from onnstream.model.table.terms import terms_of
from tests.model.events import MIXED, PLAIN, batch_of

CASES = {
    "stream": (MIXED, ModelSettings()),
    "online": (PLAIN, ModelSettings(preset="online")),
    "paper": (PLAIN, ModelSettings(preset="paper")),
    "weighted": (MIXED, ModelSettings(preset="small")),
    "one_field": (FeatureSettings(label="y", categorical=["a"]), ModelSettings(embedding_dim=1)),
    "long_rows": (PLAIN, ModelSettings(embedding_dim=130)),  # which a Triton program takes in two pieces
}
# More fields than a Triton program takes at once. Only `a` to `c` have values; the others use their missing one.
WIDE = (FeatureSettings(label="y", categorical=["a", "b", "c", *map(str, range(67))]), ModelSettings(embedding_dim=10))
RATES = [0.02, 0.01, 0.05, 0.5, 0.001, 0.9, 0.999, 1e-3, 0.4, 0.5, 0.8, 30.0, 1.5, 300.0]


def planned_steps(features, settings, device, sizes):
    """Each step's table and plan. Rows are random, and the later steps both admit IDs and meet admitted ones."""
    table = IdTable(Layout(features.fields, settings), TableSettings(memory_mb=32), device)
    torch.manual_seed(0)
    table.rows.weights.normal_()
    table.rows.optimizer.uniform_()
    table.rows.evidence.uniform_()[:, evidence.PULL] -= 0.5
    table.rows.of_fields.uniform_()[:, evidence.SHIFT] -= 0.7
    events = 0
    for seed, size in enumerate(sizes):
        terms = terms_of(batch_of(features, size, seed), np.zeros((len(features.fields), 2)))
        events += 1000 * size  # so that rows have gaps

        def write(plan, terms=terms, events=events):
            plan.rates[:] = RATES
            table.plan_learning(terms, plan, events)

        yield table.rows, WaitingRunner(device, None).plan(PlanSize(size, len(features.fields), len(terms.keys)), write)


def assert_matches_reference(make_backend, features, settings, device, sizes=(1, 300, 40), close=assert_close):
    layout = Layout(features.fields, settings)
    fused, reference = make_backend(layout), ReferenceBackend(layout)
    tolerance = {"rtol": 1e-4, "atol": 1e-4}
    for rows, plan in planned_steps(features, settings, device, sizes):
        count = int(plan.counts[GROUPS])
        groups, expected_groups = fused.gather(rows, plan), reference.gather(rows, plan)
        close(fused.as_rows(groups)[:count], expected_groups, **tolerance)

        extracted, expected = fused.extract(groups, plan), reference.extract(expected_groups, plan)
        close(extracted[:2], expected[:2], **tolerance)

        slopes = torch.randn_like(expected.inputs), torch.randn_like(expected.linear)
        gradients, expected_gradients = extracted.group_gradients(*slopes), expected.group_gradients(*slopes)
        close(fused.as_rows(gradients)[:count], expected_gradients, **tolerance)

        gradients.view(-1)[0] = expected_gradients[0, 0] = torch.nan  # that row alone must stay as it was
        if layout.has_linear:  # and so must one whose last number is bad
            expected_gradients[-1, -1] = torch.nan
            (gradients[-1, -1, :1] if gradients.ndim == 3 else gradients[count - 1, -1:]).fill_(torch.nan)
        for is_finite in (torch.tensor(count % 5 > 0, device=device), torch.tensor(True, device=device)):
            expected_rows = Rows(*(tensor.clone() for tensor in rows))
            fused.update_rows(rows, plan, gradients, is_finite)
            reference.update_rows(expected_rows, plan, expected_gradients, is_finite)
            close(rows, expected_rows, **tolerance)

            lessons = torch.rand(len(plan.labels), 2, device=device) - torch.tensor([0.5, 0.0], device=device)
            sums = fused.weigh_evidence(rows, plan, lessons, is_finite)
            close(sums, reference.weigh_evidence(expected_rows, plan, lessons, is_finite), **tolerance)
            fused.follow_fields(rows, sums)
            reference.follow_fields(expected_rows, sums)
            close(rows, expected_rows, **tolerance)

    for is_finite in (False, True):
        state = [torch.randn(1500, device=device), torch.randn(1500, device=device), torch.rand(2, 1500, device=device)]
        expected_state, flag = [tensor.clone() for tensor in state], torch.tensor(is_finite, device=device)
        fused.update_dense(*state, plan.rates, flag)
        reference.update_dense(*expected_state, plan.rates, flag)
        close(state, expected_state)


class CompiledForHopper:
    """Stands in for a kernel: a launch compiles it for sm_90 with the launcher's own arguments."""

    def __init__(self, kernel, sizes):
        self._kernel, self._sizes = kernel, sizes

    def __getitem__(self, grid):
        return self._compile

    def _compile(self, *arguments, num_warps=4, **constants):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        signature = dict(zip(self._kernel.arg_names, map(mangle_type, arguments), strict=False))
        source = triton.compiler.ASTSource(self._kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": num_warps})
        self._sizes[compiled.name] = len(compiled.asm["cubin"])


def _triton_against_reference(case, **options):
    from onnstream.model.step.backends.cuda import CudaBackend

    cpu = torch.device("cpu")
    assert_matches_reference(lambda layout: CudaBackend(layout, cpu), *CASES[case], cpu, **options)


def interpret(case):
    assert "triton" not in sys.modules
    os.environ["TRITON_INTERPRET"] = "1"
    _triton_against_reference(case, sizes=(1, 300 if case == "one_field" else 40, 8))


def compile_for_hopper(case):
    """The bytes of each kernel's machine code."""
    from onnstream.model.step.backends import cuda_embeddings, cuda_evidence, cuda_updates

    sizes = {}
    for module, names in (
        (cuda_embeddings, "gather extract group_gradients"),
        (cuda_updates, "update_rows update_dense"),
        (cuda_evidence, "weigh_evidence sum_by_field"),
    ):
        for name in names.split():
            setattr(module, name, CompiledForHopper(getattr(module, name), sizes))
    _triton_against_reference(case, sizes=(8,), close=lambda *_, **__: None)  # nothing ran, so nothing is compared
    return sizes
