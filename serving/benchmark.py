"""Serving speed, side by side with peers: python -m serving.benchmark --help. It needs wrk and an idle machine."""

import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from serving.workloads import load, prepare, without_http
from tools.results import DEMUR, Row, write_results
from tools.servers import running

HERE = Path(__file__).parent.resolve()
Given = Annotated[Path, typer.Option(resolve_path=True)]


@dataclass(frozen=True)
class Server:
    command: list[object]
    path: str
    encoding: str
    health: str
    env: dict[str, str] = field(default_factory=dict)


def measure(server: Server, workloads: dict[str, Path], seconds: int, log: Path) -> dict[str, Row]:
    environment, rows = {"PYTHONPATH": f"{HERE / 'peers'}:{HERE.parent}", **server.env}, {}
    with running(server.command, log, environment, HERE / "peers", health=server.health) as client:
        time.sleep(2)  # The first worker to answer is not the last to start.
        for name, folder in workloads.items():
            bodies, connections = folder / server.encoding, 8 if name == "12mp" else 32
            load(client.port, server.path, bodies, 1, connections=2)  # warm-up
            alone = load(client.port, server.path, bodies, 2, connections=1) if name == "small" else {}
            busy = load(client.port, server.path, bodies, seconds, connections)
            rows[name] = {"rate": busy["rate"], "failed": busy["refused"] + busy["broken"]}
            rows[name] |= {key: alone[key] for key in ("p50_ms", "p99_ms") if alone}
            time.sleep(connections / max(busy["rate"], 4))  # Let abandoned requests drain.
    return rows


def main(
    small_model: Given,
    photo_model: Given,
    photo_model_fp32: Given,
    small_images: Given,
    photos: Given,
    litserve_python: Annotated[Path, typer.Option()],
    mlserver_python: Annotated[Path, typer.Option()],
    rounds: int = 3,
    seconds: int = 3,
    work: Path = Path("work"),
) -> None:
    work = work.resolve()
    small = {"small": prepare(small_images, work / "small", 1000)}
    large = {
        "1mp": prepare(photos, work / "1mp", 100, (1152, 864)),
        "12mp": prepare(photos, work / "12mp", 12, (4000, 3000)),
    }
    tutorial = [sys.executable, "-m", "bentoml", "serve", "tutorial:Tutorial", "--host", "127.0.0.1"]
    peers = {
        "tutorial": (tutorial, "/predict", "form", "/readyz"),
        "litserve": ([litserve_python.absolute(), "lit.py"], "/predict", "json", "/health"),
        "mlserver": ([mlserver_python.absolute(), "mls.py"], "/v2/models/peer/infer", "v2", "/v2/models/peer/ready"),
    }
    groups: dict[str, list[Row]] = {}

    def run(name: str, server: Server, workloads: dict[str, Path]) -> None:
        for workload, row in measure(server, workloads, seconds, work / "servers.log").items():
            groups.setdefault(f"{workload} {name}", []).append(row)
            print(workload, name, row, file=sys.stderr)

    for _ in range(rounds):
        for workloads, ours, theirs in ((small, small_model, small_model), (large, photo_model, photo_model_fp32)):
            for name, peer in peers.items():
                run(name, Server(*peer, {"BENCH_MODEL": str(theirs)}), workloads)
            run("demur", Server([*DEMUR, "serve", ours], "/v1/predict", "raw", "/readyz"), workloads)
            for workload, folder in workloads.items():
                groups.setdefault(f"{workload} no HTTP", []).append(without_http(ours, folder / "raw", seconds))
        faster = max(("litserve", "mlserver"), key=lambda n: statistics.mean(row["rate"] for row in groups[f"1mp {n}"]))
        run(
            "like for like",
            Server(*peers[faster], {"BENCH_MODEL": str(photo_model), "BENCH_LIKE_FOR_LIKE": "1"}),
            large,
        )

    versions = {
        name: subprocess.check_output([python, "-c", f"import {name}; print({name}.__version__)"], text=True).strip()
        for name, python in (("litserve", litserve_python), ("mlserver", mlserver_python))
    }
    write_results(
        HERE / "results/peers.json", dict(sorted(groups.items())), seconds=seconds, like_for_like=faster, **versions
    )


if __name__ == "__main__":
    typer.run(main)
