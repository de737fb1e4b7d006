"""A real Ray cluster of two nodes on loopback, each with a simulated GPU of its own."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

ON_LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
GPUS = {"GPU-aaaa": 100, "GPU-bbbb": 200}


def pretend_gpu(**more):
    folder = Path(__file__).parent / "harness/pretend_nvml"
    return {"PYTHONPATH": str(folder), "GPU_UUID": "GPU-aaaa", "GPU_USER": str(os.getpid()), **more}


@contextlib.contextmanager
def two_nodes():
    """Yields the address, and the process that the nodes descend from."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | ON_LOOPBACK | pretend_gpu()
    with subprocess.Popen([sys.executable, "-P", __file__], env=environment, **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address, psutil.Process(head.pid)


def serve(folder):
    os.environ["RAY_TMPDIR"] = folder
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with usage reporting off, Ray's API server asks cloud metadata services where it is.
    Node.start_api_server = lambda *_, **__: None
    cluster = Cluster()
    try:
        for uuid, watts in GPUS.items():
            os.environ |= {"GPU_UUID": uuid, "GPU_WATTS": str(watts)}
            small = {"num_cpus": 0, "object_store_memory": 80 << 20, "no_monitor": True}
            cluster.add_node(node_ip_address="127.0.0.1", **small)
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        serve(scratch)
