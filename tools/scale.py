"""Time and peak memory of each interface at two sizes: python -m tools.scale --help. It needs wrk and an idle machine.

The network is demur's smallest and trains briefly, so that the figures show demur's own costs.
"""

import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import typer
from PIL import Image, ImageOps

from demur.review.database import Database
from demur.review.queue import Entry, Queue
from demur.review.schema import items
from serving.workloads import load, prepare
from tools.results import DEMUR, Row, run_timed, write_results
from tools.servers import running

SIZES = ((10_000, 100), (100_000, 1_000))
_SETTINGS = {"backbone.name": "demur/tiny", "train.epochs": 1, "train.min_steps": 0, "mixing.ratio": 0.25}
_SETTINGS |= {"background.finetune_epochs": 0.01, "background.screen": 0.9}
_SETTINGS |= {"background.weight_epochs": 0.1, "background.weight_passes": 0.1}
_RECIPE = ["--recipe", "small", *(part for key, value in _SETTINGS.items() for part in ("--set", f"{key}={value}"))]


def make_folders(tiny_imagenet: Path, folder: Path, images: int, classes: int) -> None:
    """`data` divides each real class in five. `fresh` holds the same images, mirrored."""
    if (folder / "done").is_file():
        return
    for number, file in enumerate(sorted(tiny_imagenet.glob("*/images/*"))[:images]):
        name = f"{number * classes // images}/{number}.jpg"
        for part in ("data", "fresh"):
            (folder / part / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / "data" / name)
        ImageOps.mirror(Image.open(file)).save(folder / "fresh" / name)
    generator = np.random.default_rng(0)
    logits, labels = generator.standard_normal((images, classes), np.float32), generator.integers(classes, size=images)
    logits[np.arange(images), labels] += 4
    np.savez(folder / "logits.npz", logits=logits, labels=labels)
    (folder / "done").touch()


def _python(code: str, *arguments: object) -> list[object]:
    return [sys.executable, "-c", f"import demur, numpy, pathlib, sys; a = sys.argv[1:]; {code}", *arguments]


def commands(folder: Path, out: Path) -> Iterator[tuple[str, Row]]:
    data, fresh, logits, model, other = (*(folder / n for n in ("data", "fresh", "logits.npz")), out / "m", out / "e")
    arrays = "f = numpy.load(a[0]); demur.calibrate_logits(x := f['logits'], f['labels']).decide_logits(x)"
    for name, command in {
        "train": [*DEMUR, "train", data, "-o", out / "run", *_RECIPE],
        "export": [*DEMUR, "export", out / "run", "-o", other],
        "fit": [*DEMUR, "fit", data, "-o", model, *_RECIPE],
        "resample": [*DEMUR, "resample", data, "--background", fresh, "-o", out / "subset", *_RECIPE],
        "calibrate": [*DEMUR, "calibrate", model],
        "evaluate": [*DEMUR, "evaluate", model],
        "calibrate DATA": [*DEMUR, "calibrate", other, fresh],
        "evaluate DATA": [*DEMUR, "evaluate", model, fresh],
        "calibrate --logits": [*DEMUR, "calibrate", "--logits", logits, "-o", out / "policy"],
        "predict": [*DEMUR, "predict", model, fresh, "--format", "jsonl"],
        "predict --ray local": [*DEMUR, "predict", model, fresh, "--format", "jsonl", "--ray", "local"],
        "package": [*DEMUR, "package", model],
        "Python: stream": _python("all(demur.load(a[0]).stream(pathlib.Path(a[1]).glob('*/*')))", model, fresh),
        "Python: calibrate_logits and decide_logits": _python(arrays, logits),
    }.items():
        yield name, run_timed(command, {"BENTOML_HOME": str(out / "bentoml")})


def _fill(store: Path, prediction: dict[str, Any], image: bytes, count: int) -> None:
    queue = Queue(Database(str(store)))
    for start in range(0, count, 5000):
        copies = ({**prediction, "decision": "review", "id": f"{n:032x}"} for n in range(start, start + 5000))
        queue.add([Entry(copy, image, "", 1, 0) for copy in copies])


def routes(folder: Path, out: Path, count: int) -> Iterator[tuple[str, Row]]:
    """The median time of one request, with `count` items in the review store."""
    bodies, store = prepare(folder / "fresh", folder / "bodies", 200), out / "reviews.db"
    image, reviewer = (bodies / "raw" / "0").read_bytes(), {"reviewer": "a"}
    command = [*DEMUR, "serve", out / "m", "--review", store]
    with running(command, out / "log", {"DEMUR_REVIEW_TOKEN": "t"}) as server:
        _fill(store, server.post("/v1/predict", content=image).json(), image, count)
        server.headers["authorization"] = "Bearer t"
        load(server.port, "/v1/predict", bodies / "raw", 2)
        v2 = (bodies / "v2" / "0").read_bytes().replace(b'"image"', b'"images"')
        held = server.post("/v1/reviews/next", json=reviewer).json()["item"]["id"]
        for (method, path), options in {
            ("POST", "/v1/predict"): {"content": image},
            ("POST", "/v1/predict/batch"): {"files": [("images", image)] * 64},
            ("POST", "/v2/models/demur/infer"): {"content": v2},
            ("POST", "/v1/reviews/next"): {"json": reviewer},
            ("GET", f"/v1/reviews/{held}/image"): {},
            ("GET", "/v1/reviews/status"): {},
            ("GET", "/v1/model"): {},
            ("GET", "/metrics"): {},
        }.items():
            times = [server.request(method, path, **options).raise_for_status().elapsed for _ in range(21)]
            family = psutil.Process(server.process.pid).children()
            memory = max(process.memory_info().rss for process in family) / 1e9
            yield (
                f"{method} {path.replace(held, 'ID')}",
                {"ms": 1000 * sorted(times)[10].total_seconds(), "peak_gb": memory},
            )
        time.sleep(1)
    with (database := Database(str(store))).writing() as connection:
        connection.execute(items.update().values(state="done", verdict="class", label=items.c.predicted, changed=0))
    database.close()
    yield "review status", run_timed([*DEMUR, "review", "status", store], allowed=(0, 3))
    yield "review export", run_timed([*DEMUR, "review", "export", store, "-o", out / "verdicts"])
    yield "review prune", run_timed([*DEMUR, "review", "prune", store, "--days", "1"])


def main(tiny_imagenet: Path, work: Path = Path("work")) -> None:
    """TINY_IMAGENET is its train folder."""
    groups: dict[str, list[Row]] = {}
    for images, classes in SIZES:
        folder = work.resolve() / f"scale-{images}"
        make_folders(tiny_imagenet, folder, images, classes)
        shutil.rmtree(out := folder / "out", ignore_errors=True)
        for measured in (commands(folder, out), routes(folder, out, images)):
            for name, row in measured:
                groups[f"{name}, {images:,} images"] = [row]
                print(name, images, row, file=sys.stderr)
    write_results(Path(__file__).with_name("scale.json"), groups, settings=_SETTINGS)


if __name__ == "__main__":
    typer.run(main)
