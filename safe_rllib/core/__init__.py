"""What every shim stands on. Nothing here imports a shim, nor Ray at import time."""
