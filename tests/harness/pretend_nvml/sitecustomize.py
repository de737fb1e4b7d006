"""On PYTHONPATH, this gives a process one simulated GPU, named and used as the environment says.

While the file that GPU_FAULT names holds "lost" or "hung", so is the GPU.
"""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml


def answering(value):
    def call(*_):
        path = Path(os.environ.get("GPU_FAULT", ""))
        fault = path.read_text() if path.is_file() else ""
        if fault == "hung":
            time.sleep(3600)
        if fault == "lost" or value is None:
            code = pynvml.NVML_ERROR_GPU_IS_LOST if fault else pynvml.NVML_ERROR_NOT_SUPPORTED
            raise pynvml.NVMLError(code)
        return value

    return call


pynvml.nvmlInit = lambda: None
pynvml.nvmlSystemGetDriverVersion = lambda: "580"
for name, value in {
    "Count": 1,
    "HandleByIndex": "handle",
    "HandleByUUID": "handle",
    "UUID": os.environ["GPU_UUID"],
    "Name": "A100",
    "MemoryInfo": SimpleNamespace(total=40, used=30),
    "ComputeRunningProcesses": [SimpleNamespace(pid=int(os.environ["GPU_USER"]))],
    "UtilizationRates": SimpleNamespace(gpu=97),
    "PowerUsage": 1000 * int(os.environ.get("GPU_WATTS", 300)),
    "TotalEnergyConsumption": None,
    "ClockInfo": 1410,
    "Temperature": 61,
    "CurrentClocksEventReasons": 0,
    "CurrentClocksThrottleReasons": 0,
}.items():
    setattr(pynvml, f"nvmlDeviceGet{name}", answering(value))
