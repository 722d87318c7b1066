"""The exceptions that the library raises itself."""


class ArgumentError(ValueError, RuntimeError):
    """A bad argument. NumPy's users catch ValueError for this and PyTorch's RuntimeError, so it is both."""


class BackendError(RuntimeError):
    """A driver, compiler or optional package is missing or has failed."""
