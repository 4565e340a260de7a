"""Algorithm 1 of "GPTQ" (Frantar, Ashkboos, Hoefler and Alistarh, 2022), in PyTorch.

It keeps the paper's three factorizations and its lazy batches of 128 columns. It works on the
transposed weight and updates in place, so that each column is contiguous and none is copied.
"""

import torch

_BATCH = 128


@torch.inference_mode()
def paper_gptq(
    weight: torch.Tensor, hessian: torch.Tensor, bits: int, group: int, damp: float = 0.01
) -> torch.Tensor:
    """The restored weight, on an asymmetric grid for each `group` columns of a row."""
    if _BATCH % group:
        raise ValueError(f"a group must divide the batch of {_BATCH}")
    damped = hessian.clone()
    damped.diagonal().add_(damp * hessian.diagonal().mean())
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    factor = torch.linalg.cholesky(inverse, upper=True)

    columns, highest = weight.T.contiguous(), 2**bits - 1
    for start in range(0, len(columns), _BATCH):
        stop = start + _BATCH
        batch, local = columns[start:stop], factor[start:stop, start:stop].contiguous()
        errors = torch.empty_like(batch)
        for j, column in enumerate(batch):
            if j % group == 0:
                low = batch[j : j + group].amin(0).clamp_(max=0)
                scale = (batch[j : j + group].amax(0).clamp_(min=0) - low) / highest
                zero_point = torch.round(-low / scale)
            codes = (column / scale).round_().add_(zero_point).clamp_(0, highest)
            restored = codes.sub_(zero_point).mul_(scale)
            torch.div(column - restored, local[j, j], out=errors[j])
            column.copy_(restored)
            batch[j + 1 :].addr_(local[j, j + 1 :], errors[j], alpha=-1)
        columns[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)
    return columns.T
