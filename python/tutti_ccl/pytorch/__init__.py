"""The torch.distributed backend "tutti". PyTorch makes its groups; only hooks.py is for direct use."""
