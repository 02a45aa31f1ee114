"""The errors that gemmladder raises. Each is raised before anything is launched."""


class GemmladderError(Exception):
    """Base of every error below."""


class ArgumentError(GemmladderError, ValueError):
    """The arguments do not describe a product that can be computed."""


class DeviceError(GemmladderError, RuntimeError):
    """The GPU or its driver is missing, or cannot run what was asked for."""


class ConfigError(GemmladderError, ValueError):
    """A lesson's constants describe a kernel that cannot work."""
