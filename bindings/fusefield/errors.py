"""The errors that Fusefield raises on purpose."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, altered or of a newer format. The message says which."""


class ConfigError(ValueError):
    """A configuration is invalid. The message names the key or the place in the file."""


class KernelError(RuntimeError):
    """A GPU kernel could not be compiled, loaded or launched."""


class StalledError(RuntimeError):
    """A Trainer has skipped many steps in a row. The message names the cause."""
