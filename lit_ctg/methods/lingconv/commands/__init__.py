"""The commands that LingConv adds."""
