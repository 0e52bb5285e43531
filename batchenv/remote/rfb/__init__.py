"""The remote framebuffer protocol (RFC 6143). Nothing here does I/O: bytes in, events out."""
