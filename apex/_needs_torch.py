"""Imported first by each package that uses torch, which apex does not install."""

_OLDEST = "2.10"
_FIX = f'Run: pip install "torch>={_OLDEST}"'

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(f"This part of apex needs PyTorch. {_FIX}", name="torch") from None

if tuple(map(int, torch.__version__.split(".")[:2])) < tuple(map(int, _OLDEST.split("."))):
    raise ImportError(f"This part of apex needs a newer PyTorch than {torch.__version__}. {_FIX}")
