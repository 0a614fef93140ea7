"""GSPT-CVAE: a long text from a short prompt, through a latent that a graph encoder finds."""
