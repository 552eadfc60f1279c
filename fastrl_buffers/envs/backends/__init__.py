"""One backend for each kind of gymnasium env: single, vector and tensor."""
