"""Values that leave PyTorch, and the work that is done on them where no operator shows it."""
