"""Read GPUs through NVML, by UUID. Nothing here changes a setting."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from analysis.run.schema import Gpu, GpuRow


class NoGpu(Exception):
    """Why there are no GPU readings."""


@functools.cache
def _initialise() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoGpu(f"NVML is not available here ({error}).") from None


def _read(call: Callable[..., Any], *arguments: Any) -> Any:
    """None for a field that this GPU, driver or user does not allow."""
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def local_gpus() -> dict[int, Gpu]:
    """By NVML's index, which is the one that nvidia-smi shows."""
    _initialise()
    gpus = {}
    for index in range(_read(pynvml.nvmlDeviceGetCount) or 0):
        with contextlib.suppress(pynvml.NVMLError):  # A job may be denied other jobs' GPUs.
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus[index] = Gpu(
                pynvml.nvmlDeviceGetUUID(handle),
                pynvml.nvmlDeviceGetName(handle),
                getattr(_read(pynvml.nvmlDeviceGetMemoryInfo, handle), "total", None),
                pynvml.nvmlSystemGetDriverVersion(),
            )
    return gpus


def compute_pids(gpu: Gpu) -> set[int]:
    handle = _read(pynvml.nvmlDeviceGetHandleByUUID, gpu.uuid)
    processes = handle and _read(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return {process.pid for process in processes or ()}


def sample(gpus: Sequence[Gpu], time_s: float) -> list[GpuRow]:
    return [_row(gpu.uuid, time_s) for gpu in gpus]


def _row(uuid: str, time_s: float) -> GpuRow:
    handle = _read(pynvml.nvmlDeviceGetHandleByUUID, uuid)

    def read(call: Callable[..., Any], *arguments: Any) -> Any:
        return None if handle is None else _read(call, handle, *arguments)

    def scaled(value: float | None, per_unit: int) -> float | None:
        return None if value is None else value / per_unit

    # Drivers before 535 know this field only by its old name.
    reasons = read(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
    if reasons is None:
        reasons = read(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
    return GpuRow(
        time_s,
        uuid,
        utilization=scaled(getattr(read(pynvml.nvmlDeviceGetUtilizationRates), "gpu", None), 100),
        memory_bytes=getattr(read(pynvml.nvmlDeviceGetMemoryInfo), "used", None),
        power_w=scaled(read(pynvml.nvmlDeviceGetPowerUsage), 1000),
        energy_j=scaled(read(pynvml.nvmlDeviceGetTotalEnergyConsumption), 1000),
        sm_clock_mhz=read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
        memory_clock_mhz=read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
        temperature_c=read(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        throttle_reasons=reasons,
    )
