import pytest


def slow(*values, **options):
    """A case that repeats a kind of check, and so runs only in `make test-full`."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)
