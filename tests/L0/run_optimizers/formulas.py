"""The optimizers that torch.optim lacks, from their definitions, in NumPy's float64."""

import numpy as np


def as_arrays(tensors):
    return [tensor.detach().cpu().double().numpy().copy() for tensor in tensors]


class Lamb:
    def __init__(
        self, params, lr=1e-3, bias_correction=True, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01,
        adam_w_mode=True, grad_averaging=True, max_grad_norm=1.0, use_nvlamb=False,
    ):  # fmt: skip
        vars(self).update(locals())
        self.params, self.t = as_arrays(params), 0
        self.m, self.v = [0.0] * len(params), [0.0] * len(params)

    def corrections(self):
        self.t += 1
        return [1 - beta**self.t if self.bias_correction else 1 for beta in self.betas]

    def step(self, grads):
        grads, (b1, b2), (c1, c2), wd = as_arrays(grads), self.betas, self.corrections(), self.weight_decay
        total = np.sqrt(sum((g**2).sum() for g in grads))
        for i, (p, g) in enumerate(zip(self.params, grads, strict=True)):
            if self.max_grad_norm and total > self.max_grad_norm:
                g = g * self.max_grad_norm / total
            g = g if self.adam_w_mode else g + wd * p
            self.m[i] = b1 * self.m[i] + (1 - b1 if self.grad_averaging else 1) * g
            self.v[i] = b2 * self.v[i] + (1 - b2) * g**2
            u = self.m[i] / c1 / (np.sqrt(self.v[i] / c2) + self.eps) + (wd * p if self.adam_w_mode else 0)
            sizes = np.linalg.norm(p), np.linalg.norm(u)
            p -= self.lr * u * (sizes[0] / sizes[1] if (wd or self.use_nvlamb) and all(sizes) else 1)


class NovoGrad(Lamb):
    def __init__(self, params, reg_inside_moment=False, norm_type=2, init_zero=False, **options):
        super().__init__(params, **{"eps": 1e-8, "weight_decay": 0.0, **options})
        self.inside, self.norm_type = reg_inside_moment, norm_type
        self.n = [0.0 if init_zero else None] * len(params)

    def step(self, grads):
        (b1, b2), (c1, c2), wd = self.betas, self.corrections(), self.weight_decay
        b3 = 1 - b1 if self.grad_averaging else 1
        for i, (p, g) in enumerate(zip(self.params, as_arrays(grads), strict=True)):
            now = np.linalg.norm(g) if self.norm_type == 2 else np.abs(g).max(initial=0)
            n = now if self.n[i] is None else self.n[i]
            self.n[i] = (
                np.sqrt(b2 * n**2 + (1 - b2) * now**2) if self.norm_type == 2 else b2 * n + (1 - b2) * now
            )
            divisor = self.n[i] / np.sqrt(c2) + self.eps
            self.m[i] = b1 * self.m[i] + b3 * (g / divisor + wd * p if self.inside else g)
            p -= self.lr * (self.m[i] / c1 if self.inside else self.m[i] / (c1 * divisor) + wd * p)
