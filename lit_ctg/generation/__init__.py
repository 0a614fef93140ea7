"""The token loop, the sampler and the backbones."""
