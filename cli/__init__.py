"""The `ood-edge` command."""
