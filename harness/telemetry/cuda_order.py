"""Which GPUs CUDA would give a process, in CUDA's order, which need not be NVML's.

The driver is asked, in a process with that environment, so that CUDA_VISIBLE_DEVICES and
CUDA_DEVICE_ORDER mean exactly what they will mean to vLLM.
"""

import ctypes
import subprocess
import sys
import uuid
from collections.abc import Mapping


def visible_uuids(environment: Mapping[str, str]) -> list[str]:
    """Empty without a driver or a visible GPU."""
    command = [sys.executable, "-P", __file__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    return result.stdout.split() if result.returncode == 0 else []


def _print_uuids() -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for ordinal in range(count.value):
        if driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetUuid(raw, device):
            sys.exit(1)
        print(f"GPU-{uuid.UUID(bytes=raw.raw)}")


if __name__ == "__main__":
    _print_uuids()
