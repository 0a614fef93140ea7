"""What the papers compare with, on the same token loop and with the same sampling."""
