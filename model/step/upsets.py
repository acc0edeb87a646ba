"""Notices when a model that was good has become worse than a constant, as after a total change of the traffic.

Its rates have shrunk with its age, so it would unlearn far more slowly than a new model learns. Adagrad then forgets.
"""

import torch
from torch import Tensor

# In nats. A model banks what it gains over a constant, up to a cap. Only one that has reached the cap can be upset, so
# that a stream with no signal, on which high rates lose to a constant, does not keep its rates high.
CAP, MARGIN, FORGETTING = 600.0, 100.0, 0.06


class Upsets:
    def __init__(self, device: torch.device) -> None:
        self.state = torch.zeros(2, device=device)  # the bank, and its lowest since it was last full

    def memory_after(self, gain: Tensor) -> Tensor:
        """The share of their sums that this step's rows keep."""
        bank, lowest = self.state.unbind()
        bank.add_(gain.nan_to_num(0, 0, 0).view(())).clamp_(0, CAP)
        lost = (lowest - bank).clamp_(min=0)
        lowest.sub_(lost).masked_fill_(bank == CAP, CAP - MARGIN)
        return lost.mul_(-FORGETTING).exp_()
