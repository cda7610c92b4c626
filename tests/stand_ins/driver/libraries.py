"""Compiles libraries with the names and symbols that a wheel's CUDA provider asks for."""

import re
import subprocess
from collections import defaultdict
from pathlib import Path

PROVIDER = "onnxruntime/capi/libonnxruntime_providers_cuda.so"
CUDNN, DRIVER = "libcudnn.so.9", "libcuda.so.1"
# Any other function logs its name and succeeds, unless `cudart.c` has it.
_BODIES = {
    "cudnnGetVersion": "long cudnnGetVersion(void) { return 91400; }",
    "cudnnCreate": "int cudnnCreate(long *handle) { *handle = 1; return 0; }",
    "cublasCreate_v2": "int cublasCreate_v2(long *handle) { *handle = 1; return 0; }",
    **{
        name: f"int {name}(long a, long b, long c, long d, long *size) {{ return *size = 0; }}"
        for name in ("cudnnGetReductionIndicesSize", "cudnnGetReductionWorkspaceSize")
    },
}


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _wanted_symbols(provider):
    """By library. The driver's have no version, and cuDNN's are looked up by name as they run."""
    needed = re.findall(r"NEEDED.*\[(libcu.*)\]", _output("readelf", "--dynamic", provider))
    symbols = defaultdict(set, {library: set() for library in needed})
    undefined = _output("nm", "--dynamic", "--undefined-only", provider)
    for name, library in re.findall(r" (_*cu\w+)(?:@(\S+))?$", undefined, re.MULTILINE):
        symbols[library or DRIVER].add(name)
    names = _output("grep", "--text", "--only-matching", "-P", r"\bcudnn[A-Z]\w+", provider)
    symbols[CUDNN] |= set(names.split())
    return symbols


def _stub(name):
    logging = f'__attribute__((weak)) int {name}(void) {{ note("call {name}\\n"); return 0; }}'
    return _BODIES.get(name, logging)


def build_libraries(wheel, folder):
    """`wheel` is where onnxruntime-gpu is installed. `folder` is then for LD_LIBRARY_PATH."""
    symbols = _wanted_symbols(wheel / PROVIDER)
    (runtime,) = (library for library in symbols if library.startswith("libcudart"))
    for library in sorted(symbols, key=lambda each: each != runtime):
        source, versions = folder / f"{library}.c", folder / f"{library}.map"
        stubs = map(_stub, sorted(symbols[library]))
        source.write_text("\n".join(["void note(const char *, ...);", *stubs]))
        versions.write_text(f"{library} {{ global: *; }};")
        other = Path(__file__).with_name("cudart.c") if library == runtime else folder / runtime
        linking = "-Xlinker", f"--version-script={versions}", f"-Wl,-soname,{library}"
        _output("cc", "-shared", "-fPIC", *linking, "-o", folder / library, source, other)
        (folder / library.rpartition(".")[0]).symlink_to(library)
