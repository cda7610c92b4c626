"""Creates the virtual environment of `make gpu`, with the torch that fits the driver.

It runs before anything is installed, so it imports only the standard library.
"""

import subprocess
import sys
from pathlib import Path

from mmexport.runtime.backends import extras
from mmexport.runtime.backends.cuda import Gpu

ROOT = Path(__file__).parents[2]
TORCH = {12: "2.10.0", 13: "2.13.0"}  # by the CUDA version of its default build


def obstacle(gpu: Gpu | None) -> str | None:
    if gpu is None:
        return "no NVIDIA GPU was found, or its driver does not start: nvidia-smi should list it"
    if gpu.capability in extras.JETSONS:
        return f"{gpu.name} needs JetPack's own libraries: follow docs/jetson.md"
    if sys.version_info < (3, 11):
        return "exporting needs Python 3.11 or later: name one, as in make gpu PYTHON=python3.12"
    return extras.old_driver_reason(gpu)


def pip_install(python: str | Path, extra: str, *others: str) -> list[str]:
    return [str(python), "-m", "pip", "install", "--editable", f"{ROOT}[{extra}]", *others]


def main(folder: Path) -> None:
    gpu = next(iter(extras.driver_gpus()), None)
    if reason := obstacle(gpu):
        sys.exit(f"error: {reason}")
    major = extras.fitting_cuda(gpu)
    # Libraries for CUDA 12 and 13 overwrite each other, so another driver starts afresh.
    stamp = folder / f"for-cuda-{major}"
    print(f"installing for {gpu.name} and CUDA {major} into {folder}", file=sys.stderr, flush=True)
    if not stamp.exists():
        _run([sys.executable, "-m", "venv", "--clear", str(folder)])
        stamp.touch()
    # scikit-image brings the photo.
    others = f"torch=={TORCH[major]}", "scikit-image", "--quiet"
    _run(pip_install(folder / "bin" / "python", "export", *others))


def _run(command: list[str]) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"error: {' '.join(command)} failed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
