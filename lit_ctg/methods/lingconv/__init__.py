"""LingConv: paraphrases that meet 40 linguistic targets."""
