"""JSON to spans. A library judges whether it is valid, and kernels find the values. flat.py does both at once."""
