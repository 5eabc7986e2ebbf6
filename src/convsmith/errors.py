"""The exceptions that convsmith raises. A message says what came in, what is needed and what to try."""


def printable(name: str) -> str:
    """A name from a model or a file, without anything that a terminal would act on."""
    return name if name.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


class Error(Exception):
    """The base of every convsmith exception."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class InvalidProblem(Error, ValueError):
    """The arguments do not describe a valid operation. Nothing was launched or written."""


class Unsupported(Error, NotImplementedError):
    """The request is valid, but convsmith cannot carry it out as asked."""


class CompileError(Error):
    """A kernel could not be built: the compiler is missing, or it refused the source."""


class DeviceError(Error):
    """The GPU, its driver or the emulator failed or cannot be used."""


class ModelError(Error):
    """A model or engine file cannot be read or converted."""


class MissingOperators(Unsupported, ModelError):
    """A model uses operators that convsmith lacks. The message lists them all."""
