"""ScoPE: a masked-LM editor that steers any model through its text."""
