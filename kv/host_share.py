"""How many pools divide this machine's memory. It is a fact about the process, set by whatever placed it."""

_pools = 1


def share_host(pools: int) -> None:
    """Before the engine starts. No pool can see the others, as memory is only taken when it is touched."""
    global _pools
    _pools = pools


def pools_on_host() -> int:
    return _pools
