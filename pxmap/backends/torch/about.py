"""What `pxmap doctor` says of torch."""

import torch


def about() -> dict[str, object]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    devices = ["cpu", *(f"cuda:{i} ({torch.cuda.get_device_name(i)})" for i in gpus)]
    distributed = torch.distributed.is_available()
    return {
        "version": str(torch.__version__),
        "devices": devices + ["mps"] * torch.backends.mps.is_available(),
        "gpus": len(gpus),
        "gloo": distributed and torch.distributed.is_gloo_available(),
        "nccl": distributed and torch.distributed.is_nccl_available(),
    }
