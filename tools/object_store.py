"""A real S3-compatible server on loopback: SeaweedFS, whose program is `weed`."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyarrow.fs import S3FileSystem

from tools.servers import free_port, wait_for

BUCKET, _KEY, _SECRET = "photos", "demur", "loopback-only"


@contextmanager
def object_store(folder: Path) -> Iterator[tuple[S3FileSystem, dict[str, str]]]:
    """Yield a client, and the environment that points demur at the server. `BUCKET` exists."""
    identity = {"name": _KEY, "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = ["weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64"]
    command += ["-s3.port.iceberg=0", "-volume.max=100", *(f"-{name}={port}" for name, port in ports.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    options = {"access_key": _KEY, "secret_key": _SECRET, "region": "us-east-1", "allow_bucket_creation": True}
    client = S3FileSystem(endpoint_override=endpoint, **options)

    def writable() -> bool:
        if server.poll() is not None:
            raise RuntimeError(f"SeaweedFS stopped:\n{(folder / 'log').read_text()}")
        with suppress(OSError):
            client.create_dir(BUCKET)
            with client.open_output_stream(f"{BUCKET}/ready") as file:
                file.write(bytes(2**12))
            return True
        return False

    try:
        wait_for(writable, 120)
        yield client, {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": _KEY, "AWS_SECRET_ACCESS_KEY": _SECRET}
    finally:
        server.kill()
        server.wait()
