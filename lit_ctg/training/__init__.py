"""The base module, checkpoints and staged recipes."""
