"""Executes the PTX of the GPU backends on the host. See docs/executor.md."""

from ptx.executor import CHIPS, ORDERS, counting, editing, ordered, racing

__all__ = ["CHIPS", "ORDERS", "counting", "editing", "ordered", "racing"]
