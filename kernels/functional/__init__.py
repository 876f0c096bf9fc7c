"""The public functions: they lower what users pass to the call of an op."""
