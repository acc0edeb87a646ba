"""The embedding work and the optimizers, three times over: plain torch, Numba and Triton."""
