"""Which device a name means."""

import torch


def usable_device(name: str) -> torch.device:
    """With an index, if it is a CUDA device; or `ValueError`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"torch sees {torch.cuda.device_count()} CUDA devices")
        if device.type != "cuda":
            torch.zeros(1, device=device).cpu()
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device {name!r} can't be used: {reason}") from None
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device
