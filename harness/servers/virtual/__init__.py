"""The virtual GPU: a vLLM platform plugin whose forward pass is a timed wait."""

import os

# Holds a preset's name and a speed, as in "a100-40gb,1.0". Unset, the plugin is inert.
ENVIRONMENT_VARIABLE = "KVGAUGE_VIRTUAL_GPU"
# The served model's name starts with this, so a client that has only a URL can tell.
MODEL_PREFIX = "virtual-gpu/"
VLLM_VERSION = "0.36.0"


def register() -> str | None:
    wanted = os.environ.get(ENVIRONMENT_VARIABLE)
    return "harness.servers.virtual.platform.VirtualPlatform" if wanted else None
