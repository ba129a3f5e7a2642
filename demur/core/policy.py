"""A calibrated policy, and the rule that turns a network's outputs into decisions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from demur.core.errors import DemurError
from demur.core.files import text_hash
from demur.core.parallel import ordered_map
from demur.core.records import Record
from demur.core.scores import Gaussians, OodScore, Outputs, log_odds, ood_score

# Finite, because JSON has no infinity. No score comes near either.
ACCEPT_ALL, ACCEPT_NONE = -1e30, 1e30
TOP_K = 3
_BLOCK_VALUES = 2**18


class Target(Record):
    """What the operator asked the thresholds to do."""

    tpr: float = Field(0.95, gt=0, lt=1)
    confidence: float | None = Field(None, ge=0.5, lt=1)
    max_error: float | None = Field(None, gt=0, lt=1)
    review_budget: float | None = Field(None, gt=0, lt=1)
    per_class: bool = False


class OodTerm(Record):
    """One term of the familiarity score, standardised on the tune split."""

    score: OodScore
    centre: float
    scale: PositiveFloat


@dataclass(frozen=True)
class Scores:
    """For N images: the predicted class, its probability, and the score behind each flag."""

    predicted: np.ndarray
    confidence: np.ndarray
    correct: np.ndarray
    in_distribution: np.ndarray


class Scoring(Record):
    """How outputs become scores. Fitted without the calibrate and test splits."""

    temperature: PositiveFloat
    ood: tuple[OodTerm, ...] = Field(min_length=1)
    statistics: str | None = None
    """The hash of the Gaussians that a `mahalanobis` term uses."""

    def apply(self, outputs: Outputs, gaussians: Gaussians | None) -> Scores:
        """Both scores are NaN for an image with any output that is not finite."""
        count, step = len(outputs), max(1, _BLOCK_VALUES // outputs.logits.shape[1])
        predicted, correct, familiar = np.empty(count, np.int64), np.empty(count), np.empty(count)

        def fill(start: int) -> None:
            rows = slice(start, start + step)
            block = outputs.take(rows)
            with np.errstate(all="ignore"):
                predicted[rows] = block.logits.argmax(1)
                correct[rows] = log_odds(block.logits / np.float32(self.temperature))
                terms = ((ood_score(term.score, block, gaussians) - term.centre) / term.scale for term in self.ood)
                familiar[rows] = sum(terms) / len(self.ood)

        list((ordered_map if count > 2 * step else map)(fill, range(0, count, step)))
        broken = ~(np.abs(correct) + np.abs(familiar) < ACCEPT_NONE)
        correct[broken] = familiar[broken] = np.nan
        return Scores(predicted, 0.5 + 0.5 * np.tanh(correct / 2), correct, familiar)


class Thresholds(Record):
    """The least score that passes each flag: one number, or one for each predicted class."""

    correct: float | tuple[float, ...]
    in_distribution: float | tuple[float, ...]


@dataclass(frozen=True)
class Decisions:
    scores: Scores
    misclassification: np.ndarray
    ood: np.ndarray

    @property
    def accepted(self) -> np.ndarray:
        return ~(self.misclassification | self.ood)


def threshold_for(threshold: float | tuple[float, ...], predicted: np.ndarray) -> float | np.ndarray:
    return np.array(threshold)[predicted] if isinstance(threshold, tuple) else threshold


def decide(scores: Scores, thresholds: Thresholds) -> Decisions:
    """A flag is raised unless `score >= threshold`, so NaN goes to review."""
    sure = scores.correct >= threshold_for(thresholds.correct, scores.predicted)
    familiar = scores.in_distribution >= threshold_for(thresholds.in_distribution, scores.predicted)
    return Decisions(scores, ~sure, ~familiar)


class Evidence(Record):
    """The calibration data, and what the policy does on it."""

    data: str
    images: int
    correct: int
    accepted: int
    accepted_wrong: int
    ood: int
    medians: tuple[float, float]
    """Of the two scores, moved just under any tie."""
    below_medians: tuple[int, int]


class Probes(Record):
    """For each flag: the probe images' scores at calibration, and how far they may move on other hardware."""

    correct: tuple[float, ...]
    in_distribution: tuple[float, ...]
    tolerance: tuple[float, float]


class Policy(Record):
    """The content of `policy.json`."""

    format: Literal[1] = 1
    model: str | None
    """The hash of the model, its classes and its preprocessing. None for a policy fitted on a logits file."""
    classes: tuple[str, ...] = Field(min_length=2)
    probabilities: bool = False
    """Whether a logits-file policy was fitted on probabilities, and so expects them."""
    scoring: Scoring
    thresholds: Thresholds
    target: Target
    promises: tuple[str, ...]
    evidence: Evidence
    probes: Probes | None = None
    created: str

    @model_validator(mode="after")
    def _one_threshold_a_class(self) -> "Policy":
        for threshold in (self.thresholds.correct, self.thresholds.in_distribution):
            if isinstance(threshold, tuple) and len(threshold) != len(self.classes):
                raise ValueError(f"{len(threshold)} thresholds for {len(self.classes)} classes")
        return self

    @cached_property
    def id(self) -> str:
        """Changes exactly when the decisions can."""
        scoring, thresholds = self.scoring, self.thresholds
        terms = [(term.score, term.centre, term.scale) for term in scoring.ood]
        rule = (scoring.temperature, terms, scoring.statistics, thresholds.correct, thresholds.in_distribution)
        return text_hash(self.model, *self.classes, *rule)[:8]


def looks_like_probabilities(values: np.ndarray) -> bool:
    """Whether every row is a distribution, allowing for a spreadsheet's rounding."""
    return bool(values[0].min() >= 0 and values.min() >= 0 and np.abs(values.sum(1) - 1).max() <= 0.05)


def as_logits(probabilities: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.log(np.where(probabilities == 0, np.float32(1e-30), probabilities))


@dataclass(frozen=True)
class Gate:
    """A policy, ready to apply."""

    policy: Policy
    gaussians: Gaussians | None = None

    def decide(self, outputs: Outputs) -> Decisions:
        return decide(self.policy.scoring.apply(outputs, self.gaussians), self.policy.thresholds)

    def decide_logits(self, logits: np.ndarray | Sequence[Sequence[float]]) -> Decisions:
        """Vectorised decisions for an N × K array, with its columns in the order of `policy.classes`."""
        return self.decide(self.outputs(logits))

    def predict_logits(self, logits: np.ndarray | Sequence[Sequence[float]]) -> list[dict[str, Any]]:
        """The same as `decide_logits`, as one prediction for each row."""
        return self.predictions(self.outputs(logits))

    def outputs(self, logits: np.ndarray | Sequence[Sequence[float]]) -> Outputs:
        """Check a caller's array, and take its logarithm if the policy was fitted on probabilities."""
        values, width = np.asarray(logits, np.float32), len(self.policy.classes)
        if values.ndim != 2 or values.shape[1] != width:
            raise DemurError(f"Expected an N × {width} array, one column for each class, not shape {values.shape}.")
        if any(term.score in ("mahalanobis", "exposure") for term in self.policy.scoring.ood):
            raise DemurError("This policy's OOD score needs more than logits. Use demur.load(MODEL).predict(images).")
        if self.policy.probabilities and ((values < 0) | (values > 1.001)).any():
            raise DemurError("This policy was fitted on probabilities, but the array has values outside 0 to 1.")
        if not self.policy.probabilities and len(values) >= 20 and looks_like_probabilities(values):
            raise DemurError("This policy was fitted on logits, but the array holds probabilities.")
        return Outputs(as_logits(values) if self.policy.probabilities else values)

    def predictions(self, outputs: Outputs) -> list[dict[str, Any]]:
        """One prediction for each image, in the shape that every interface gives. A broken score is None."""
        policy, decisions = self.policy, self.decide(outputs)
        with np.errstate(all="ignore"):
            logits = outputs.logits.astype(np.float64)
            weights = np.exp((logits - logits.max(1, keepdims=True)) / policy.scoring.temperature)
            top = _top_classes(logits)
            shares = weights[np.arange(len(top))[:, None], top] / weights.sum(1, keepdims=True)
        scores, model = decisions.scores, policy.model and policy.model[:8]
        columns = (top, shares, scores.correct, scores.in_distribution, decisions.misclassification, decisions.ood)
        results = []
        for classes, chances, correct, familiar, unsure, ood in zip(*(c.tolist() for c in columns), strict=True):
            top_k = [
                {"label": policy.classes[i], "probability": _number(chance) or 0.0}
                for i, chance in zip(classes, chances, strict=True)
            ]
            results.append(
                {
                    "label": top_k[0]["label"],
                    "confidence": top_k[0]["probability"],
                    "decision": "review" if unsure or ood else "accept",
                    "flags": {"misclassification": unsure, "ood": ood},
                    "scores": {"correct": _number(correct), "in_distribution": _number(familiar)},
                    "top_k": top_k,
                    "model": model,
                    "policy": policy.id,
                }
            )
        return results


def _top_classes(logits: np.ndarray) -> np.ndarray:
    """N × `TOP_K`, best first and the first of equals first. With many classes, sorting them all takes much longer."""
    left, top = np.fmax(logits, ACCEPT_ALL), np.empty((len(logits), min(TOP_K, logits.shape[1])), np.int64)
    for place in range(top.shape[1]):
        top[:, place] = left.argmax(1)
        left[np.arange(len(left)), top[:, place]] = -np.inf
    return top


def _number(value: float) -> float | None:
    return round(value, 6) if value == value else None
