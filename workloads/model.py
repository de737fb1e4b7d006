"""A workload is phases in order; a phase is a weighted mix of request classes."""

from collections.abc import Callable

from msgspec import Struct

from workloads.lengths import Lengths, parse_lengths


class RequestClass(Struct, frozen=True):
    """Prompt and output lengths, drawn independently. Weights in a mix sum to 1."""

    prompt: str
    output: str
    weight: float = 1.0

    @property
    def prompts(self) -> Lengths:
        return parse_lengths(self.prompt)

    @property
    def outputs(self) -> Lengths:
        return parse_lengths(self.output)


class Mix(Struct, frozen=True):
    """One phase. `share` is its part of the workload's requests; shares sum to 1."""

    classes: tuple[RequestClass, ...]
    share: float = 1.0

    def expect(self, function: Callable[[RequestClass], float]) -> float:
        return sum(each.weight * function(each) for each in self.classes)

    def moment(self, prompt: int = 0, output: int = 0) -> float:
        """E[s^prompt · o^output], exactly."""
        return self.expect(lambda each: each.prompts.moment(prompt) * each.outputs.moment(output))

    @property
    def context_tokens(self) -> float:
        """The context behind each output token, summed over a request: E[s·o + o(o + 1)/2]."""
        return self.moment(1, 1) + (self.moment(output=2) + self.moment(output=1)) / 2

    @property
    def longest(self) -> int:
        return max(each.prompts.high + each.outputs.high for each in self.classes)


class Workload(Struct, frozen=True):
    name: str
    phases: tuple[Mix, ...]

    @property
    def longest(self) -> int:
        return max(phase.longest for phase in self.phases)

    def describe(self) -> str:
        def classes(phase: Mix) -> str:
            weighted = len(phase.classes) > 1
            return "; ".join(
                (f"{each.weight:.1%} " if weighted else "")
                + f"prompt {each.prompt}, output {each.output}"
                for each in phase.classes
            )

        if len(self.phases) == 1:
            return classes(self.phases[0])
        return ", then ".join(f"{phase.share:.0%} of ({classes(phase)})" for phase in self.phases)

    def blended(self) -> Mix:
        """All of its requests as one mix, the order of the phases forgotten."""
        return Mix(
            tuple(
                RequestClass(each.prompt, each.output, each.weight * phase.share)
                for phase in self.phases
                for each in phase.classes
            )
        )
