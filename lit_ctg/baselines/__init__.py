"""What the papers compare with, on the same engine and with the same sampling."""
