"""Guards on custom models: they train, or say why they cannot."""
