"""The commands that GSPT-CVAE adds."""
