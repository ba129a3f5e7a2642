"""The Python interface. Each function imports its stage when called, so that serving never imports torch."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from demur.core.classifier import Classifier
from demur.core.errors import DemurError, require_extras
from demur.core.model import CONTACT_SHEET, REPORT, check_destination, new_model, read_gate
from demur.core.policy import Gate, Target
from demur.core.predictor import Device
from demur.core.storage import Location, locate, locate_all

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def _optional(path: Location | None) -> Path | None:
    return None if path is None else Path(path)


def load(model: Location, device: Device = "auto") -> Classifier:
    """Open a calibrated model folder."""
    return Classifier.open(model, device)


def load_policy(folder: Location) -> Gate:
    """Open a policy that was fitted on logits, to apply it with `predict_logits` or `decide_logits`."""
    return read_gate(Path(folder))


def fit(
    data: Location,
    output: Location,
    *,
    recipe: Location = "default",
    settings: Mapping[str, Any] | None = None,
    background: Location | None = None,
    extra_classes: Location | None = None,
    ood: Location | Sequence[Location] = (),
    add: Location | Sequence[Location] = (),
    splits_from: Location | None = None,
    seed: int = 0,
    device: Device = "auto",
    restart: bool = False,
) -> dict[str, Any]:
    """Train, export and calibrate at 95% TPR. Returns the figures on the test split.

    The work in progress is in `OUTPUT.run`, so the same call resumes it. A model at `output` is replaced only when
    the new one is complete. Under `torchrun`, all but the first process return nothing, once training has ended.
    """
    require_extras("train", "cpu")
    from demur.calibration.job import ON_TEST, calibrate_model, report_on, score_ood
    from demur.calibration.scoring import Scorer, check_readable
    from demur.export.job import export
    from demur.training.inputs import Job
    from demur.training.job import train

    folder = Path(output).resolve()
    check_destination(folder)
    for path in locate_all(ood):
        check_readable(path)
    run = folder.with_name(f"{folder.name}.run")
    job = Job(
        locate(data),
        os.fspath(recipe),
        settings or {},
        locate(background),
        locate(extra_classes),
        _optional(splits_from),
        seed,
        device,
        restart,
        locate_all(add),
    )
    if not train(job, run):
        return {}
    runtime: Device = "cpu" if device == "cpu" else "auto"
    with new_model(folder) as partial:
        scorer = Scorer(export(run, partial, runtime), runtime)
        gate, _ = calibrate_model(scorer, None, Target())
        others = score_ood(scorer, locate_all(ood))
        figures = report_on(scorer.model, gate, scorer.own("test"), others, ON_TEST, partial / REPORT)
        if (run / CONTACT_SHEET).is_file():
            shutil.copyfile(run / CONTACT_SHEET, partial / CONTACT_SHEET)
    shutil.rmtree(run)
    return figures


def calibrate(
    model: Location,
    data: Location | None = None,
    *,
    ood: Location | Sequence[Location] = (),
    device: Device = "auto",
    ray: str | None = None,
    **target: Any,
) -> dict[str, Any]:
    """Fit a new policy and make it current. Returns its figures on the calibration images.

    `target` takes `tpr`, `confidence`, `max_error`, `review_budget` and `per_class`. One that cannot be met raises
    `TargetMissed` and changes nothing.
    """
    from demur.calibration import job

    return job.calibrate(Path(model), locate(data), Target.checked(target, "Target"), locate_all(ood), device, ray)


def evaluate(
    model: Location,
    data: Location | None = None,
    *,
    ood: Location | Sequence[Location] = (),
    device: Device = "auto",
    report: Location | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Measure the current policy on labelled images, by default the model's test split."""
    from demur.calibration import job

    return job.evaluate(Path(model), locate(data), locate_all(ood), device, _optional(report), ray)


def calibrate_logits(
    logits: "ArrayLike",
    labels: "ArrayLike",
    *,
    classes: Sequence[str] | None = None,
    output: Location | None = None,
    **target: Any,
) -> Gate:
    """Fit a policy to an N × K array of logits or probabilities, and store it in `output` if that is given."""
    from demur.calibration.history import install
    from demur.calibration.logits import check_policy_folder, fit_logits
    from demur.calibration.logits_file import table_from_arrays

    if labels is None:
        raise DemurError("calibrate_logits needs one label for each row.")
    table = table_from_arrays(logits, labels, classes, "calibrate_logits")
    gate, _ = fit_logits(table, Target.checked(target, "Target"))
    if output is not None:
        check_policy_folder(Path(output))
        install(Path(output), gate.policy)
    return gate
