"""The losses of classAug, mixup and Outlier Exposure on one batch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from demur.training.mixing import IGNORED, Batch


class Losses(NamedTuple):
    labelled: Tensor
    """The one number to descend for the real and extra classes, on both heads."""
    real: Tensor
    """Each real image's cross-entropy on the class head."""
    background: Tensor
    """Each background image's divergence from uniform."""


def divergence_from_uniform(logits: Tensor) -> Tensor:
    """KL(uniform ‖ softmax) for each row."""
    return logits.logsumexp(1) - logits.mean(1) - math.log(logits.shape[1])


def batch_losses(batch: Batch, logits: Tensor, exposure: Tensor | None, known: int, weights: Tensor) -> Losses:
    """`weights` has one entry for each real image."""
    count, labelled = len(batch.labels), len(batch.labels) + len(batch.extra_labels)

    def cross_entropy(head: Tensor) -> Tensor:
        first = functional.cross_entropy(head[:count], batch.labels, reduction="none")
        if batch.mixup is None:
            return first
        return torch.lerp(
            functional.cross_entropy(head[:count], batch.mixup[0], reduction="none"), first, batch.mixup[1]
        )

    real = cross_entropy(logits)
    extra = functional.cross_entropy(logits[count:labelled], batch.extra_labels, reduction="sum")
    loss = (real @ weights + extra) / (count + (batch.extra_labels != IGNORED).sum())
    if exposure is None:
        return Losses(loss, real, divergence_from_uniform(logits[labelled:, :known]))
    return Losses(loss + cross_entropy(exposure) @ weights / count, real, divergence_from_uniform(exposure[labelled:]))
