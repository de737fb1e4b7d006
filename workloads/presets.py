"""Named workloads, each a tuple of equal phases in the inline syntax."""

_ONE_TO_ONE = "prompt=10..1600,output=10..1600"
_TWO_TO_ONE = "prompt=10..2133,output=10..1066"
_ONE_TO_TWO = "prompt=10..1066,output=10..2133"

PRESETS: dict[str, tuple[str, ...]] = {
    "pd-1:1": (_ONE_TO_ONE,),
    "pd-2:1": (_TWO_TO_ONE,),
    "pd-1:2": (_ONE_TO_TWO,),
    # The paper's 8:1 ranges are unknown; these split the same 3,200 tokens as its other mixes.
    "pd-8:1": ("prompt=10..2844,output=10..355",),
    "pd-mixed": (_TWO_TO_ONE, _ONE_TO_TWO),
    "shared-prefix": ("prefix=1024,prefixes=4,prompt=10..500,output=10..500",),
    "multi-turn": ("turns=5,prompt=20..300,output=50..400",),
    # A tenth of the length, for a cache a tenth of the size.
    "mini-1:1": ("prompt=1..160,output=1..160",),
    "mini-2:1": ("prompt=1..213,output=1..107",),
    "mini-1:2": ("prompt=1..107,output=1..213",),
    "mini-8:1": ("prompt=1..284,output=1..36",),
    "mini-mixed": ("prompt=1..213,output=1..107", "prompt=1..107,output=1..213"),
}

LONGBENCH = "longbench-v2"
RESTORE = "restore"

PAPER_MIXES = ("pd-1:1", "pd-2:1", "pd-1:2")
MINI_MIXES = ("mini-1:1", "mini-2:1", "mini-1:2")
