"""Times one peer's training step, in the peers' own environment. Its arguments are a name, a file and a `Run` as JSON.

Each peer gets its fastest settings: no regularisation or norm, and IDs that are already numbered and on the device.
"""

import json
import sys
import tempfile
import types
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.measuring import Work, rate_of

TrainStep = Callable[[torch.Tensor, torch.Tensor], object]


class Run(NamedTuple):
    dim: int
    hidden: list[int]
    batch: int
    device: str
    threads: int
    seconds: float


def deepctr(sizes: list[int], run: Run) -> TrainStep:
    # Importing the package would otherwise ask PyPI for its latest version.
    sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda version: None)
    from deepctr_torch.inputs import SparseFeat
    from deepctr_torch.models import ONN

    columns = [SparseFeat(f"f{field}", size, run.dim) for field, size in enumerate(sizes)]
    model = ONN(columns, columns, run.hidden, l2_reg_embedding=0, l2_reg_linear=0, device=run.device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(ids: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy(model(ids.float())[:, 0], labels).backward()
        optimizer.step()

    return step


def fuxictr(sizes: list[int], run: Run) -> TrainStep:
    """Its package on PyPI has the layers and the training step but not the model zoo, so ONN is assembled here."""
    from fuxictr.features import FeatureMap
    from fuxictr.pytorch.layers import FeatureEmbedding, MLP_Block
    from fuxictr.pytorch.models import BaseModel

    fields = len(sizes)
    features = FeatureMap("criteo", tempfile.gettempdir())
    features.features.update(
        {f"f{n}": {"type": "categorical", "source": "", "vocab_size": s} for n, s in enumerate(sizes)}
    )
    features.labels, features.num_fields = ["click"], fields
    i, j = torch.triu_indices(fields, fields, 1, device=run.device)

    class Onn(BaseModel):
        def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            e = self.rows(self.get_inputs(batch)).view(-1, fields, fields, run.dim)
            inputs = torch.cat([e.diagonal(dim1=1, dim2=2).flatten(1), (e * e.transpose(1, 2)).sum(3)[:, i, j]], 1)
            return {"y_pred": self.output_activation(self.layers(inputs))}

    model = Onn(features, gpu=0 if run.device == "cuda" else -1, verbose=0, model_root=features.data_dir, metrics=[])
    model.rows = FeatureEmbedding(features, fields * run.dim)
    model.layers = MLP_Block(fields * run.dim + len(i), hidden_units=run.hidden, output_dim=1)
    model.compile("adam", "binary_crossentropy", 1e-3)
    model.model_to_device()
    model._max_gradient_norm = 10.0
    return lambda ids, labels: model.train_step({"click": labels} | {f"f{n}": ids[:, n] for n in range(fields)})


def main(name: str, data: str, run: Run) -> None:
    torch.set_num_threads(run.threads)
    torch.set_float32_matmul_precision("high")  # a GPU's tensor cores
    ids, labels = (torch.from_numpy(array).to(run.device) for array in np.load(data).values())
    step = {"deepctr": deepctr, "fuxictr": fuxictr}[name]((ids.amax(0) + 1).tolist(), run)
    batches = cycle(list(zip(ids.split(run.batch), labels.split(run.batch), strict=True))[:-1])
    print(json.dumps(rate_of(Work(lambda batch: step(*batch), batches, run.batch), run.seconds).repeats))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Run(*json.loads(sys.argv[3])))
