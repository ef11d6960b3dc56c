"""A stand-in for torch_npu. Like the real one it imports PyTorch first, and adds `torch.npu` last."""

import torch

from torch_npu import npu

torch.npu = npu
