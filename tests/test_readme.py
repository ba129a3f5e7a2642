"""The README's commands, as written. Only the recipe is changed, to one that needs no download."""

import re
import shlex
import sys

from support import QUICK, ROOT, cli, clothes, clothes_folder, set_flags

from tools.servers import running


def test_from_a_folder_to_a_served_model(tmp_path):
    classes = {"Trouser": "trouser", "Sneaker": "sneaker", "Coat": "coat"}
    clothes_folder(tmp_path / "photos", 0, 250, classes)
    clothes_folder(tmp_path / "new-photos", 300, 303, classes)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    lines = [line for block in blocks for line in block.splitlines() if line.startswith("demur ")]
    fit, calibrate, predict, serve = (shlex.split(line, comments=True)[1:] for line in lines)

    cli(*fit, "--recipe", "small", *set_flags(QUICK), cwd=tmp_path)
    assert (tmp_path / "model" / "report.html").is_file()
    assert "at most 5% of accepted predictions are wrong" in cli(*calibrate, cwd=tmp_path).stdout
    assert len(cli(*predict, cwd=tmp_path).stdout.splitlines()) == 1 + 9
    with running([sys.executable, "-m", "demur", *serve], tmp_path / "log", cwd=tmp_path) as server:
        assert server.post("/v1/predict", content=clothes("Bag")[0]).json()["review"] == {"queued": True}
