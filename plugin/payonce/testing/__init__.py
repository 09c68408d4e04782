"""A mock provider and a clock, for testing a roll-out without keys or a network.

This package imports no other part of payonce, so that tests can use it as an independent oracle.
"""

from .calls import Call
from .clock import Clock
from .provider import Provider
from .server import ConnectionCut, serve

__all__ = ["Call", "Clock", "ConnectionCut", "Provider", "serve"]
