"""Puts the kernels into models that were written for other libraries."""
