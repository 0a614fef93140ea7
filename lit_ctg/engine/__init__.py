"""The engine: continuous batching, the key-value cache, steering and the sampler."""
