"""A page for people and an API for programs, on one scheduler."""
