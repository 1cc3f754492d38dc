"""The options that the alternating benchmarks share."""

from typing import Literal

from compilation.options import config, option


@config
class RoundOptions:
    """Repetition and output."""

    rounds: int = option(5, "How often each contender takes its turn.", shapes_code=False, minimum=1)
    json: bool = option(False, "Print JSON instead of a table.", shapes_code=False)


@config
class WorkloadOptions:
    """What to run."""

    workloads: list[Literal["single", "prefill", "batch", "mixed", "long"]] = option(
        ["single", "prefill", "batch"], "The standard workloads to time.", shapes_code=False
    )


@config
class PeerFolderOptions:
    """The other engines."""

    peers_dir: str = option(".peers", "Where `make peers` has installed them.", shapes_code=False)
