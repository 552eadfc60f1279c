"""How the dtypes of torch and of numpy correspond."""

import numpy as np
import torch

NUMPY_DTYPES = {  # numpy's dtype for each of torch's that has one.
    torch.from_numpy(np.empty(0, code)).dtype: np.dtype(code)
    for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
}
TORCH_DTYPES = {array_dtype: dtype for dtype, array_dtype in NUMPY_DTYPES.items()}
# torch cannot index the wider unsigned dtypes on every device. It can index a view in these.
SIGNED_DTYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
