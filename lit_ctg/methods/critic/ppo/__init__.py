"""PPO, which tunes the model itself."""
