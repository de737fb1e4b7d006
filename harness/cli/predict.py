from typing import Annotated

import typer

from harness.cli import options
from workloads.errors import InputError


def predict(
    workload: options.Workload,
    kv_tokens: Annotated[int, options.count("M: the KV cache's size in tokens.")],
    step_time: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            callback=options.within(1e-5, 10),
            help="b: the mean time of a step under this workload, in seconds.",
        ),
    ],
    chunk: Annotated[
        int, options.count("c: the tokens in a step.", "--chunk", "--max-num-batched-tokens")
    ] = 512,
    block_size: options.BlockSize = 16,
    max_num_seqs: options.MaxNumSeqs = None,
    tokenizer: options.TokenizerOrModel = None,
    longbench: options.LongBench = None,
    as_json: options.Json = False,
) -> None:
    """Predict μ for one engine from the formula. Needs no server.

    Example: kvgauge predict -w pd-1:1 --kv-tokens 131000 --step-time 0.0372
    """
    given = dict(locals())

    import msgspec

    from analysis.report.wording import LIMITS, number, percent
    from analysis.run.schema import Capacity
    from analysis.theory import bounds
    from harness.cli.output import print_json, print_table
    from harness.cli.sources import fitted
    from harness.experiments.progress import say

    chosen = fitted(workload, given, kv_tokens).workload
    if chosen.longest > kv_tokens:
        raise InputError(
            f"{chosen.name} has requests of up to {chosen.longest:,} tokens, which a cache of "
            f"{kv_tokens:,} cannot hold. Raise --kv-tokens, or shorten the workload."
        )
    capacity = Capacity(
        kv_tokens=kv_tokens,
        block_size=block_size or 16,
        max_num_seqs=max_num_seqs,
        token_budget=chunk,
    )
    result = bounds.predict_phases(
        [mix.share for mix in chosen.phases],
        [bounds.predict(mix, capacity, step_time) for mix in chosen.phases],
    )
    if chosen.origin:
        say(f"Using {chosen.origin.describe()}.")
    if as_json:
        print_json({"workload": chosen.name, "kv_tokens": kv_tokens, **msgspec.to_builtins(result)})
        return
    rows = [
        ["μ, the paper's formula", f"{result.mu_paper:,.3f} req/s"],
        ["μ, predicted", f"{result.mu_predicted:,.3f} req/s"],
        ["Limit", LIMITS[result.limit]],
        *([f"  {LIMITS[name]} bound", f"{mu:,.3f} req/s"] for name, mu in result.bounds.items()),
        ["E[g]", f"{result.token_steps:,.1f} token-steps"],
        *[["Found in the prefix cache", f"{result.cached_tokens:,.0f} tokens a prompt"]]
        * bool(result.cached_tokens),
        ["δ", percent(result.delta)],
        ["Stable below μ(1 − δ)", f"{number(result.mu_predicted * (1 - result.delta))} req/s"],
    ]
    print_table(chosen.name, ["Figure", "Value"], rows)
