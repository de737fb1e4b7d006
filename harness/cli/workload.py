from typing import Annotated

import typer

from harness.cli import options


def workload(
    name: Annotated[str, typer.Argument(metavar="WORKLOAD", help=options.WORKLOAD_HELP)],
    as_json: options.Json = False,
) -> None:
    """Describe a workload. Sends nothing.

    Example: kvgauge workload pd-2:1
    """
    from harness.cli.output import print_json, print_line, print_table
    from workloads.lengths import mixture
    from workloads.spec import load_workload

    chosen = load_workload(name)
    classes = chosen.blended().classes
    weights = [each.weight for each in classes]
    figures = {
        "prompt_tokens": mixture([each.prompts for each in classes], weights).figures(),
        "output_tokens": mixture([each.outputs for each in classes], weights).figures(),
    }
    if as_json:
        print_json({"workload": chosen.name, **figures, "longest_request": chosen.longest})
        return
    print_line(chosen.describe())
    print_line(f"The longest request needs a --max-model-len of {chosen.longest:,}.")
    rows = [
        [key.removesuffix("_tokens"), *(f"{round(value, 1):,}" for value in each.values())]
        for key, each in figures.items()
    ]
    print_table(chosen.name, ["Tokens", *figures["prompt_tokens"]], rows)
