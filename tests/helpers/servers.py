"""Starting `mmexport serve` and a real `tritonserver`, on loopback."""

import base64
import io
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.error
import urllib.request
import venv
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.helpers.support import required
from tests.stand_ins import slow_decoder

TRITON = Path(sys.prefix, "triton")  # where `make test` puts it
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def encoded(media):
    """An image or a file, in base64."""
    if isinstance(media, Path):
        return base64.b64encode(media.read_bytes()).decode()
    media.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def image_part(image):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(image)}"}}


def fetch(url, body=None, headers=()):
    """The status and the body."""
    try:
        with _DIRECT.open(
            urllib.request.Request(url, body, dict(headers)), timeout=120
        ) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    metrics_url: str
    headers: tuple = ()
    grpc: str = ""

    def metric(self, name, **labels):
        """The sum of those with these labels."""
        text = fetch(self.metrics_url, headers=self.headers)[1].decode()
        found = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", text, re.MULTILINE)
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(float(value) for own, value in found if all(each in own for each in wanted))


@contextmanager
def _running(command, log, **options):
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


def _await_line(process, log, pattern):
    wait_until(lambda: re.search(pattern, log.read_text()) or process.poll() is not None)
    found = re.search(pattern, log.read_text())
    assert found, log.read_text()
    return found


@contextmanager
def http_server(bundle, log, *options, api_key=None, hold=None):
    """Decoding is slow for as long as the file `hold` exists."""
    slowed = slow_decoder.SOURCE.format(hold=str(hold)) if hold else ""
    program = f"{slowed}\nfrom mmexport.cli import main; main()"
    command = [sys.executable, "-c", program, "serve", bundle, "--port", 0, "--target", "cpu"]
    headers = (("Authorization", f"Bearer {api_key}"),) if api_key else ()
    with _running([*command, *options, *["--api-key", api_key] * bool(api_key)], log) as process:
        url = _await_line(process, log, r"serving on (\S+)\n")[1]
        yield Server(process, url, f"{url}/metrics", headers)


def _triton_environment(scratch):
    """Our libraries with numpy 1, as in Triton's containers. mmexport itself is not installed."""
    venv.create(scratch / "python", symlinks=True)
    version = "{}.{}".format(*sys.version_info)
    packages = scratch / "python" / "lib" / f"python{version}" / "site-packages"
    for name in ("numpy", "numpy.libs"):
        (packages / name).symlink_to(TRITON / name)
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search(r"^numpy|mmexport|\.pth$", path.name):
            (packages / path.name).symlink_to(path)
    server = TRITON / "pytriton" / "tritonserver"
    stub = "triton_python_backend_stub"
    if not (server / "backends" / "python" / stub).exists():
        shutil.copy(server / "python_backend_stubs" / version / stub, scratch / stub)
        shutil.move(scratch / stub, server / "backends" / "python" / stub)
    paths = {"PATH": scratch / "python" / "bin", "LD_LIBRARY_PATH": Path(sys.base_prefix, "lib")}
    joined = {name: f"{path}:{os.environ.get(name, '')}" for name, path in paths.items()}
    return server, {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | joined


@contextmanager
def triton_server(repository, scratch, *options):
    required(TRITON, "make test installs tritonserver")
    server, environment = _triton_environment(scratch)
    with ExitStack() as sockets:
        taken = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        http, grpc, metrics = (each.getsockname()[1] for each in taken)
    command = [server / "bin" / "tritonserver", f"--model-repository={repository}", *options]
    command += [f"--backend-directory={server / 'backends'}", "--allow-gpu-metrics=false"]
    for door, port in (("http", http), ("grpc", grpc), ("metrics", metrics)):
        command += [f"--{door}-address=127.0.0.1", f"--{door}-port={port}"]
    log = scratch / "triton.log"
    with _running(command, log, env=environment, cwd=scratch) as process:
        _await_line(process, log, "Started Metrics Service")
        urls = f"http://127.0.0.1:{http}", f"http://127.0.0.1:{metrics}/metrics"
        yield Server(process, *urls, grpc=f"127.0.0.1:{grpc}")
