"""Pretrained Hugging Face models: finding, pinning and loading them."""
