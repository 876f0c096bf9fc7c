"""Failures that the command line reports in one line."""


class InputError(ValueError):
    """A file, folder or setting cannot be used."""


class TrainingError(RuntimeError):
    """Training cannot go on. The last checkpoint is intact."""
