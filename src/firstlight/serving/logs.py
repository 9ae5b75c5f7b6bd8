"""The server's log: one JSON object a line, with the ID of the request that it was written for."""

import json
import logging
import os
import sys
from contextvars import ContextVar
from typing import Any

from firstlight.schema import moment

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)


def new_request_id() -> str:
    return os.urandom(12).hex()


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": moment(record.created).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "process": record.process,
            "message": record.getMessage().strip(),
            "request_id": REQUEST_ID.get(),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})


def config() -> dict[str, Any]:
    """For `logging.config.dictConfig`. A terminal gets plain lines."""
    form = {"format": "%(message)s"} if sys.stderr.isatty() else {"()": f"{__name__}.JsonLines"}
    logger = {"handlers": ["default"], "level": "INFO", "propagate": False}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"default": form},
        "handlers": {"default": {"class": "logging.StreamHandler", "formatter": "default"}},
        "loggers": {"firstlight": logger, "uvicorn": dict(logger)},
    }
