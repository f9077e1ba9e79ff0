"""Cappé's online EM, which learns from a stream in one pass and in constant memory."""

from jaxhmm.fit.online.feeding import update
from jaxhmm.fit.online.scan import Steps
from jaxhmm.fit.online.state import State, init

__all__ = ["State", "Steps", "init", "update"]
