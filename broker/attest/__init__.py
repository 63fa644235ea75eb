"""One module per kind of proof: how a node makes it, and how the issuer verifies it."""
