"""Video, read with FFmpeg in a child process, under a deadline."""
