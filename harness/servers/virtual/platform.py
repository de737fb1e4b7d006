"""What vLLM asks of a hardware platform, answered for a card that is not there."""

import socket
from typing import Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from harness.servers.virtual.cards import chosen_card


def _nothing(*_: object, **__: object) -> None:
    """There is no device to select, seed or load kernels for."""


def _keep_stores_on_loopback() -> None:
    """With data parallelism vLLM opens a torch store, which would listen on every interface."""
    from vllm.distributed import utils

    create = utils.create_tcp_store
    if create.__module__ == __name__:
        return

    def create_on_host(host: str, port: int, listen_socket: Any = None, **options: Any) -> Any:
        if listen_socket is None and options.get("is_master"):
            listen_socket = socket.create_server((host, port))
            port = listen_socket.getsockname()[1]
        return create(host, port, listen_socket, **options)

    utils.create_tcp_store = create_on_host


class VirtualPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "virtual"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    device_control_env_var = "KVGAUGE_VIRTUAL_DEVICES"

    import_kernels = set_device = manual_seed_all = staticmethod(_nothing)
    update_block_size_for_backend = staticmethod(_nothing)
    inference_mode = staticmethod(torch.no_grad)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return f"virtual {chosen_card()[0].name}"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return chosen_card()[0].memory_gib << 30

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        _keep_stores_on_loopback()
        parallel = vllm_config.parallel_config
        parallel.worker_cls = "harness.servers.virtual.worker.VirtualWorker"
        if parallel.world_size == 1:
            parallel.distributed_executor_backend = "uni"  # Spares a process for each engine.
