"""One step on the device: score a planned batch, then learn from it."""

import torch
from torch import Tensor

from model.backends.interface import Backend, Rows
from model.layout import Layout
from model.network import probabilities, seeded_network
from model.operations import Features
from model.plan import Plan
from model.tuning import T


class Step:
    def __init__(self, layout: Layout, backend: Backend, rows: Rows, bfloat16: bool) -> None:
        device = rows.weights.device
        self._layout, self._backend, self._rows = layout, backend, rows
        self._precision = torch.autocast(device.type, torch.bfloat16, enabled=bfloat16, cache_enabled=False)
        self.random = torch.Generator(device)
        self.network = seeded_network(layout).to(device)
        self._parameters = list(self.network.parameters())
        self.weights = torch.cat([torch.zeros(0, device=device), *(p.detach().flatten() for p in self._parameters)])
        torch.nn.utils.vector_to_parameters(self.weights, self._parameters)
        self.moments = self.weights.new_zeros(2, len(self.weights))
        self._gradient = torch.zeros_like(self.weights)
        self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        self.drift = torch.tensor([4.0, 0.0, 0.0], device=device)
        settings = layout.settings
        self.two_passes = bool(layout.parts.deep) and (settings.norm == "batch" or settings.dropout > 0)
        if T.ema:
            self.averaged = seeded_network(layout).to(device)
            self.average = self.weights.clone()
            torch.nn.utils.vector_to_parameters(self.average, self.averaged.parameters())

    @torch.no_grad()
    def features(self, plan: Plan[Tensor]) -> Features:
        groups = self._backend.gather(self._rows, plan)
        if self._layout.is_fusable:
            return Features(*self._backend.extract(groups, plan)[:2])
        return self.network.operations(torch.nn.functional.embedding(plan.group_of, groups))

    @torch.no_grad()
    def score(self, features: Features) -> Tensor:
        with self._precision:
            return probabilities(self.network(features))

    def learn(self, plan: Plan[Tensor]) -> Tensor:
        groups = self._backend.gather(self._rows, plan)
        if self._layout.is_fusable:
            inputs, linear, group_gradients = self._backend.extract(groups, plan)
            leaves = [inputs.requires_grad_(), linear.requires_grad_()]
            features = Features(inputs, linear)
        else:
            leaves, group_gradients = [groups.requires_grad_()], lambda gradient: gradient
            features = self.network.operations(torch.nn.functional.embedding(plan.group_of, groups))
        ctr = self.score(features) if self.two_passes else None
        if self.two_passes:
            self.network.train(len(plan.labels) > 1)
        with self._precision:
            logits = self.network(features, self.random)
        if self.two_passes:
            self.network.eval()
        trained = logits.detach().sigmoid()
        if T.ema:
            with torch.no_grad(), self._precision:
                self.averaged.level.copy_(self.network.level)
                ctr = probabilities(self.averaged(features))
        slopes = plan.weights * (trained - plan.labels)
        gradients = torch.autograd.grad(logits, [*leaves, *self._parameters], slopes)
        if ctr is None:
            ctr = probabilities(logits.detach())
        if self._parameters:
            torch.cat([gradient.flatten() for gradient in gradients[len(leaves) :]], out=self._gradient)
        is_finite = (self._gradient.dot(self._gradient) + slopes.sum()).isfinite()
        if T.wide_alone:
            gradients = list(gradients)
            gradients[1] = (
                torch.lerp(gradients[1], (linear.detach() + self.network.level).sigmoid() - plan.labels, T.wide_alone)
                * plan.weights
            )
        self._backend.update_rows(self._rows, plan, group_gradients(*gradients[: len(leaves)]), is_finite)
        if self._parameters:
            self._backend.update_dense(self.weights, self._gradient, self.moments, plan.rates, is_finite)
        if T.ema:
            self.average.lerp_(self.weights, T.ema)
        self.skipped += ~is_finite
        if T.level_q:
            variance, residual, spread = self.drift
            error, information = -slopes.sum(), (plan.weights * trained * (1 - trained)).sum()
            keep = (-information / T.level_mem).exp()
            residual, spread = keep * residual + error, keep * keep * spread + information
            surprise = (residual * residual / (spread + 1) - T.level_z).relu()
            variance = variance + T.level_q * information + T.level_jump * surprise * (1 - keep) / (spread + 1)
            variance = 1 / (1 / variance + information)
            self.network.level += (variance * error).clamp(-1, 1)
            self.drift.copy_(torch.stack([variance, residual, spread]))
        return ctr

    def optimizer_state(self) -> dict[str, Tensor]:
        """Views by name, in the shapes of the weights that they belong to."""
        state = {"drift": self.drift, "skipped": self.skipped}
        for moment, flat in zip(("mean", "square"), self.moments, strict=True):
            pieces = flat.split([parameter.numel() for parameter in self._parameters])
            for (name, parameter), piece in zip(self.network.named_parameters(), pieces, strict=True):
                state[f"{moment}:{name}"] = piece.view(parameter.shape)
        return state
