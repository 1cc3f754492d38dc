"""Sends our packages' logs to stderr, and leaves everyone else's alone."""

import logging
import sys

from compiled_llm.config import environment

PACKAGES = ("compiled_llm", "model_executor", "compilation", "kv")
# Its lines have their own dates, and may be JSON, so they get no prefix.
ACCESS_LOG = "compiled_llm.access"


class _StderrHandler(logging.Handler):
    """Looks up sys.stderr for each record, so that it follows a redirection made after set-up."""

    def emit(self, record: logging.LogRecord) -> None:
        # An application that has set up logging already gets the record, through the root logger.
        if logging.getLogger().handlers:
            return
        try:
            print(
                record.getMessage() if record.name == ACCESS_LOG else self.format(record),
                file=sys.stderr,
                flush=True,
            )
        except Exception:
            self.handleError(record)


def configure_logging() -> None:
    """Safe to call repeatedly. A level that the application gave one of our loggers is kept."""
    level = environment.logging_level()
    for package in PACKAGES:
        logger = logging.getLogger(package)
        if level is not None or logger.level == logging.NOTSET:
            logger.setLevel(level or logging.INFO)
        if not any(isinstance(handler, _StderrHandler) for handler in logger.handlers):
            handler = _StderrHandler()
            handler.setFormatter(_formatter())
            logger.addHandler(handler)


def configure_rank_logging(rank: int, level: int) -> None:
    """In a rank's own process. The others would repeat rank 0, so they keep to warnings unless debugging."""
    configure_logging()
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.setLevel(max(level, logging.WARNING) if rank and level > logging.DEBUG else level)
        for handler in logger.handlers:
            handler.setFormatter(_formatter(f"[rank {rank}] "))


def _formatter(origin: str = "") -> logging.Formatter:
    return logging.Formatter(f"%(levelname)s %(asctime)s {origin}%(message)s", "%H:%M:%S")
