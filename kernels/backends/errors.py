"""The package's exceptions."""

import re


class ArgumentError(ValueError, RuntimeError):
    """An argument cannot be used. Also a RuntimeError, which torch raises in the same cases."""

    def renamed(self, **names: str) -> "ArgumentError":
        """The same error, for a function that has other names for an op's arguments."""
        return ArgumentError(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(self)))


class BackendError(RuntimeError):
    """The backend named in `use_backend` cannot serve a call."""
