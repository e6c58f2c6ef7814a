"""Python imports this as it starts, so a process that a test starts has the pretend GPU too."""

try:
    import torch
    from pretend_gpu import launching, operators

    torch.cuda._device_count_nvml = lambda: 1
    torch.cuda.init()
    operators.install()
    launching.install()
except Exception as error:  # Python would go on, with a GPU that computes nothing
    raise SystemExit("the pretend GPU could not start") from error
