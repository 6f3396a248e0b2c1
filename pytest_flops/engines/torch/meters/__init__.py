"""What feeds the shared meters from PyTorch: operations, storages and saved activations."""
