"""The control-plane half of TLS bootstrap."""
