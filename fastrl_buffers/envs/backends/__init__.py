"""One backend for each kind of gymnasium env: single envs, vector envs, and vector envs that return tensors."""
