"""ms-swift's plug-ins import their logger from here."""

import logging


def get_logger(*_: object, **__: object) -> logging.Logger:
    return logging.getLogger("plugin")
