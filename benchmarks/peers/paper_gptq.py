"""Algorithm 1 of "GPTQ" (Frantar, Ashkboos, Hoefler and Alistarh, 2022), in PyTorch.

Both forms keep the paper's three factorizations and its lazy batches of 128 columns. They return
the restored weight, on an asymmetric grid for each `group` columns of a row.
"""

import torch

_BATCH = 128


def _inverse_factor(hessian: torch.Tensor, group: int, damp: float) -> torch.Tensor:
    if _BATCH % group:
        raise ValueError(f"a group must divide the batch of {_BATCH}")
    damped = hessian.clone()
    damped.diagonal().add_(damp * hessian.diagonal().mean())
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    return torch.linalg.cholesky(inverse, upper=True)


def _grid(group: torch.Tensor, axis: int, highest: int) -> tuple[torch.Tensor, torch.Tensor]:
    low = group.amin(axis).clamp_(max=0)
    scale = (group.amax(axis).clamp_(min=0) - low) / highest
    return scale, torch.round(-low / scale)


def _rounded(
    column: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, highest: int
) -> torch.Tensor:
    codes = (column / scale).round_().add_(zero_point).clamp_(0, highest)
    return codes.sub_(zero_point).mul_(scale)


@torch.inference_mode()
def paper_gptq(
    weight: torch.Tensor, hessian: torch.Tensor, bits: int, group: int, damp: float = 0.01
) -> torch.Tensor:
    """Line for line as the paper states it, on a row-major weight."""
    factor, highest = _inverse_factor(hessian, group, damp), 2**bits - 1
    remaining, restored = weight.clone(), torch.zeros_like(weight)
    for start in range(0, weight.shape[1], _BATCH):
        stop = start + _BATCH
        batch, local = remaining[:, start:stop].clone(), factor[start:stop, start:stop]
        errors = torch.zeros_like(batch)
        for j in range(batch.shape[1]):
            if j % group == 0:
                grid = _grid(batch[:, j : j + group], 1, highest)
            restored[:, start + j] = column = _rounded(batch[:, j], *grid, highest)
            errors[:, j] = error = (batch[:, j] - column) / local[j, j]
            batch[:, j:] -= error[:, None] @ local[None, j, j:]
        remaining[:, stop:] -= errors @ factor[start:stop, stop:]
    return restored


@torch.inference_mode()
def transposed_gptq(
    weight: torch.Tensor, hessian: torch.Tensor, bits: int, group: int, damp: float = 0.01
) -> torch.Tensor:
    """Tuned: on the transposed weight and in place, so no column is strided or copied."""
    factor, highest = _inverse_factor(hessian, group, damp), 2**bits - 1
    columns = weight.T.contiguous()
    for start in range(0, len(columns), _BATCH):
        stop = start + _BATCH
        batch, local = columns[start:stop], factor[start:stop, start:stop].contiguous()
        errors = torch.empty_like(batch)
        for j, column in enumerate(batch):
            if j % group == 0:
                grid = _grid(batch[j : j + group], 0, highest)
            restored = _rounded(column, *grid, highest)
            torch.div(column - restored, local[j, j], out=errors[j])
            column.copy_(restored)
            batch[j + 1 :].addr_(local[j, j + 1 :], errors[j], alpha=-1)
        columns[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)
    return columns.T
