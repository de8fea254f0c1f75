"""What the fused optimizers share."""

import torch


class FusedOptimizer(torch.optim.Optimizer):
    """An optimizer whose step understands `MasterParameter`."""
