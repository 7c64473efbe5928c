"""The `ocl` device as PyTorch sees it: its kernels, `torch.ocl`, and its hooks in autograd, optimisers and saving."""
