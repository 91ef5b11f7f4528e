"""The logger that users configure."""

import logging

log = logging.getLogger("stepstream")
