"""JSON to spans. A library judges whether it is valid, and kernels that rely on that find the values."""
