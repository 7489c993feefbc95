"""The logger `berth`, which has the errors that the SDK survives."""

import logging

log = logging.getLogger("berth")
