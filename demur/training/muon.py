"""Muon (Jordan et al., 2024) for a trunk's weight matrices, with Adam's steps for everything else."""

import torch
from torch import Tensor

_MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.7750, 2.0315)


def orthogonalised(matrix: Tensor, steps: int = 4) -> Tensor:
    """`matrix` with its singular values moved close to 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T, steps).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(steps):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


class Muon(torch.optim.AdamW):
    """AdamW, except in groups marked `orthogonal`, which step along their orthogonalised Nesterov momentum.

    Such a step is scaled to the size of one of Adam's, so both kinds take the same rate and weight decay.
    `torch.optim.Muon` takes no convolution kernels and computes in bf16, which most CPUs only emulate.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in filter(lambda group: group["orthogonal"], self.param_groups):
            for weight in filter(lambda weight: weight.grad is not None, group["params"]):
                gradient, weight.grad = weight.grad, None  # Without a gradient, AdamW passes it over.
                state = self.state[weight]
                if not state:
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                direction = gradient.add(state["momentum"].mul_(_MOMENTUM).add_(gradient), alpha=_MOMENTUM).flatten(1)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                size = 0.2 * max(direction.shape) ** 0.5
                weight.sub_(orthogonalised(direction).reshape(weight.shape), alpha=group["lr"] * size)
        super().step()
