"""`python -m uqkernels demo`: small real models, trained through the fused ops."""
