"""The one logger that payonce writes to."""

import logging

log = logging.getLogger("payonce")
