"""What export_onnx raises when a file is not good enough to keep."""


class VerificationError(RuntimeError):
    """The new ONNX file failed a check, so it was not written.

    `node` and `module` name where it first went wrong, and `output` the output that shows it.
    Each is None when the failure has no such place.
    """

    def __init__(
        self, message: str, *, node: str | None = None, module: str | None = None, output: str | None = None
    ) -> None:
        super().__init__(message)
        self.node = node
        self.module = module
        self.output = output
