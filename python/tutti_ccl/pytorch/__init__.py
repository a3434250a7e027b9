"""The torch.distributed backend "tutti". PyTorch makes its groups; nothing here is called directly."""
