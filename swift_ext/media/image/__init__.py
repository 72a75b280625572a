"""Still images, read with Pillow."""
