"""PyTorch's own side: private interfaces, operator schemas, dtypes, layouts, and the contracts of its CPU kernels."""
