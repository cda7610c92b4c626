"""A real shared library that answers as NVIDIA's driver does when it is asked for its GPUs."""

import subprocess

_SOURCE = """
#include <string.h>
static int ready;
int cuInit(unsigned flags) { ready = !STATUS; return STATUS; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return ready ? 0 : 3; }
int cuDeviceGet(int *device, int ordinal) { *device = 7; return ordinal ? 101 : 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, NAME, size); return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0xab, 16); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == MAJOR ? CAPABILITY / 10 : CAPABILITY % 10;
    return device == 7 && (attribute == MAJOR || attribute == MINOR) ? 0 : 1;
}
"""


def write(folder, version, capability, name="Stand-in GPU", status=0):
    """`version` is 12080 for CUDA 12.8, and `status` is what cuInit returns."""
    from cuda.bindings.driver import CUdevice_attribute as attributes

    values = {
        "VERSION": version,
        "CAPABILITY": capability,
        "NAME": f'"{name}"',
        "STATUS": status,
        "MAJOR": int(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
        "MINOR": int(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
    }
    library = folder / f"driver-{version}-{capability}-{status}.so"
    defines = [f"-D{key}={value}" for key, value in values.items()]
    command = ["gcc", "-shared", "-fPIC", *defines, "-o", library, "-xc", "-"]
    subprocess.run(command, input=_SOURCE.encode(), check=True)
    return str(library)
