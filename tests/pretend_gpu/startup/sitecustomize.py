"""Python imports this as it starts, so a process that a test starts has the pretend GPU too."""

import torch
from pretend_gpu import launching, operators

torch.cuda._device_count_nvml = lambda: 1
torch.cuda.init()
operators.install()
launching.install()
