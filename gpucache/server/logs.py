"""The server's log on stderr, as text or as JSON. Either way a record is one line. Any thread."""

import datetime
import json
import logging
from enum import StrEnum

from gpucache.errors import one_line


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class _Lines(logging.Formatter):
    """Formats records, on whichever thread logs them. It does not change once it is made.

    A caller adds fields to a JSON line with `extra={"fields": {...}}`.
    """

    def __init__(self, form: LogFormat) -> None:
        super().__init__()
        self._form = form

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        time, message = moment.isoformat(timespec="milliseconds"), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._form is LogFormat.JSON:
            line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
            line |= {"message": message, **getattr(record, "fields", {})}
            return json.dumps(line | ({"traceback": trace} if trace else {}))
        # A traceback is indented, so that no text in it can be mistaken for a record.
        below = [f"    {one_line(each)}" for each in (trace or "").splitlines()]
        return "\n".join([f"{time} {record.levelname} {one_line(message)}", *below])


def start(form: LogFormat) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(form))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("gpucache").setLevel(logging.INFO)
