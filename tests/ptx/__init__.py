"""Executes the PTX of the GPU backends on the host. See "The PTX executor" in docs/backends.md."""

from ptx.executor import CHIPS, ORDERS, counting, editing, ordered, racing

__all__ = ["CHIPS", "ORDERS", "counting", "editing", "ordered", "racing"]
