"""What `fma serve` keeps on the disk: the applied models, and the local admin token."""
