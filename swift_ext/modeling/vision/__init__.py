"""Turns a batch's images and clips into the decoder's input."""
