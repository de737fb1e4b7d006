"""Print the installed vLLM's requirements, less those that only a GPU needs.

`make setup` feeds this to pip, which keeps the virtual GPU's install to about a quarter of
vLLM's usual size. torch is left out too: the Makefile installs it first.
"""

import re
from importlib.metadata import requires

GPU_ONLY = re.compile(
    r"torch|nvidia-|pynvvideocodec|flashinfer|tilelang|nvtx|fastsafetensors|instanttensor"
    r"|quack-kernels|tokenspeed-mla|humming-kernels",
    re.IGNORECASE,
)

for requirement in requires("vllm") or []:
    if "extra ==" not in requirement and not GPU_ONLY.match(requirement):
        print(requirement)
