"""`python -m apex`: print versions and back ends, and check every kernel against its reference."""

import platform
import sys

import apex
from apex.kernels import backends, self_check

# isort: split
import torch  # after apex, which says what to install if torch is missing


def _check_device(device: torch.device) -> int:
    print(f"\n{device}" + (f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""))
    if backends.backend(device.type).ops is None:
        print(f"  PyTorch ops run here, so there is no kernel to check. {backends.how_to_build(device.type)}")
        return 0
    failures = 0
    for name, check in self_check.checks(device):
        try:
            check()
            verdict = "ok"
        except (AssertionError, RuntimeError) as error:
            failures += 1
            verdict = "FAILED: " + " ".join(str(error).split())
        print(f"  {name:<16}{verdict}", flush=True)
    return failures


def main() -> int:
    print(
        f"apex {apex.__version__}, torch {torch.__version__}, Python {platform.python_version()}, "
        f"{platform.platform()}"
    )
    for device_type in ("cpu", "cuda"):
        print(f"{device_type.upper()} kernels: {backends.backend(device_type).description}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    failures = sum(_check_device(device) for device in [torch.device("cpu"), *gpus])
    if not gpus:
        print("\nNo GPU is visible, so no CUDA kernel was run.")
    if failures:
        print(f"\n{failures} of the checks failed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
