"""The pretrained trunk of the default recipe, and what its closed-form head reads."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from demur.data.cache import PixelFile
from demur.gate.head.memory import Memory
from demur.networks.backbones import Trunk
from demur.networks.depths import Embedder
from demur.training.features import embed_images
from training.papers.runs import Bench, Size

_SIDE = 98
"""Plenty for images of 32 px."""


def trunk_settings(size: Size, bench: Bench, cpu_side: int = _SIDE) -> dict[str, object]:
    """Changes to a recipe for DINOv2-S, or at the size `toy` for a toy transformer."""
    trunk: dict[str, object] = {"image.size": cpu_side if size == "cpu" else _SIDE}
    if size == "toy":
        trunk = {"image.size": 32, "backbone.name": "timm/test_vit"}
    return trunk | ({"backbone.weights": bench.weights} if bench.weights else {})


@dataclass(frozen=True)
class Views:
    embedding: np.ndarray
    """N × D."""
    features: np.ndarray
    """N × parts × width."""

    def __len__(self) -> int:
        return len(self.embedding)

    def take(self, rows: np.ndarray) -> "Views":
        return Views(self.embedding[rows], self.features[rows])


class _BothViews(nn.Module):
    """Stands in for a trunk whose embedding is followed by the features."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.embedder, self.mean = Embedder(trunk).to(trunk.mean.device), trunk.mean
        with torch.no_grad():
            _, self.parts, width = self.embedder(torch.zeros(1, *trunk.size, 3, device=self.mean.device))[1].shape
        self.width = trunk.width + self.parts * width

    def forward(self, pixels: Tensor) -> Tensor:
        embedding, features = self.embedder(pixels.permute(0, 2, 3, 1))
        return torch.cat([embedding, features.flatten(1)], 1)


def views(trunk: Trunk, pixels: PixelFile, file: Path) -> Views:
    """They are kept in `file`. A second call reads it, or goes on where the first stopped."""
    both = _BothViews(trunk)
    rows = embed_images(both, pixels, file, "Embedding")
    return Views(rows[:, : trunk.width], rows[:, trunk.width :].reshape(len(rows), both.parts, -1))


def memory_of(parts: list[Views], labels: np.ndarray, can_vouch: np.ndarray) -> Memory:
    """For a head, with every image a group of its own."""
    return Memory(
        features=np.concatenate([part.features for part in parts], dtype=np.float16),
        embedding=np.concatenate([part.embedding for part in parts], dtype=np.float16),
        labels=labels,
        groups=np.arange(len(labels)),
        can_vouch=can_vouch,
    )
