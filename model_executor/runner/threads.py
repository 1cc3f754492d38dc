"""How many threads the CPU can really run for this process."""

import logging
from pathlib import Path

import torch

from model_executor.platforms.cores import usable_cores

logger = logging.getLogger(__name__)


def limit_threads(root: Path = Path("/")) -> None:
    """Threads that outnumber the cores wait on each other at every kernel, and slow everything down.

    Torch's count, which follows the physical cores and the user's wishes, is only ever lowered.
    """
    cores = usable_cores(root)
    if torch.get_num_threads() > cores:
        torch.set_num_threads(cores)
    logger.info("Threads: %d, on %d usable cores.", torch.get_num_threads(), cores)
