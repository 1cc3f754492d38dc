"""Seeds for the commands and replicas, whose samples must not repeat from one start to the next."""

import hashlib
import logging
import secrets
from collections.abc import Mapping

from compiled_llm.config.engine_args import EngineArgs

logger = logging.getLogger(__name__)

# The largest seed is one less.
SEED_LIMIT = 2**63


def ensure_seed(args: EngineArgs) -> int:
    """Returns the user's seed. If there is none, it draws one and sets it in `args`."""
    settings = args.explicit_settings()
    if settings.is_explicit("seed"):
        return settings["seed"]
    args.seed = secrets.randbits(48)
    logger.info("Drew a seed; --seed %d repeats these samples.", args.seed)
    return args.seed


def replace_seed(args: EngineArgs, seed: int) -> None:
    """The user may have given it inside `model_config`."""
    if isinstance(nested := vars(args).get("model_config"), Mapping) and "seed" in nested:
        args.model_config = {**nested, "seed": seed}
    else:
        args.seed = seed


def derived_seed(seed: int, purpose: str) -> int:
    """Far from that of any other purpose, since a request's `n` outputs take the seeds that follow it."""
    return int.from_bytes(hashlib.sha256(f"{seed} {purpose}".encode()).digest()) % SEED_LIMIT
