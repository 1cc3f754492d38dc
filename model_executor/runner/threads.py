"""How many threads the CPU can really run for this process."""

import logging
import os
from pathlib import Path

import torch

from model_executor.platforms.cores import physical_cores, usable_cores

logger = logging.getLogger(__name__)


def limit_threads(root: Path = Path("/")) -> None:
    """Threads that outnumber the cores wait on each other at every kernel, and slow everything down.

    Torch's count is only ever lowered: to one for each physical core, unless the user has chosen it.
    """
    cores = usable_cores(root)
    most = cores if "OMP_NUM_THREADS" in os.environ else min(cores, physical_cores(root))
    if torch.get_num_threads() > most:
        torch.set_num_threads(most)
    logger.info("Threads: %d, on %d usable cores.", torch.get_num_threads(), cores)
