"""What `verify` found, as data and as text. Imports no torch."""

from dataclasses import dataclass

KINDS = ("prefill", "decode", "mixed")


@dataclass(frozen=True)
class StepCheck:
    # One of KINDS.
    kind: str
    tokens: int
    # The graph that was replayed, as in "piecewise 8", if any.
    graph: str | None
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # false for NaN

    def __str__(self) -> str:
        verdict = "ok" if self.passed else f"FAIL > {self.limit:.0e}"
        return f"{self.graph or 'no graph':<15} {self.error:7.1e} {verdict}"


@dataclass(frozen=True)
class Divergence:
    """The first place in a step whose values are not the reference's."""

    layer: int
    # Numbered as in a dump. There are several only if `splitting_ops` holds more than attention.
    pieces: list[int]
    place: str

    def __str__(self) -> str:
        pieces = " or ".join(f"piece_{piece}" for piece in self.pieces)
        return f"{pieces}, {self.place}" if pieces else self.place


@dataclass(frozen=True)
class Culprit:
    # "graph replay", "kernel", "pass", "compiler" or "tracing".
    stage: str
    name: str
    # An engine that was started with it passed every step.
    flag: str
    # Further faults, which the flag turns off as well.
    others: tuple[str, ...] = ()


@dataclass(frozen=True)
class VerifyReport:
    """True if every step passed."""

    # What the errors measure.
    measure: str
    steps: list[StepCheck]
    divergence: Divergence | None = None
    culprit: Culprit | None = None
    # Why the search for a culprit could not finish.
    bisection_error: str | None = None

    @property
    def failures(self) -> list[StepCheck]:
        return [step for step in self.steps if not step.passed]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join([f"Error: {self.measure}.", "", *self._table(), "", *self._verdict()])

    def _table(self) -> list[str]:
        cells = {(step.tokens, step.kind): str(step) for step in self.steps}
        width = max(map(len, cells.values()))
        rows = [("tokens", *KINDS)] + [
            (str(tokens), *(cells.get((tokens, kind), "-") for kind in KINDS))
            for tokens in sorted({step.tokens for step in self.steps})
        ]
        return ["   ".join([size.rjust(6), *(x.ljust(width) for x in row)]).rstrip() for size, *row in rows]

    def _verdict(self) -> list[str]:
        if self.passed:
            return [f"PASSED: all {len(self.steps)} steps agree with the eager reference."]
        lines = [f"FAILED: {len(self.failures)} of {len(self.steps)} steps differ from the eager reference."]
        if self.divergence:
            lines.append(f"First divergence: {self.divergence}")
        if culprit := self.culprit:
            names = ", and ".join([f"{culprit.stage} {culprit.name}", *culprit.others])
            lines += [f"Culprit: {names}", f"Turn it off: {culprit.flag}", "With that, every step passes."]
        if self.bisection_error:
            lines.append(f"The search for the culprit stopped: {self.bisection_error}")
        return lines
