"""Parts of the kinds `azure`, `gcp`, `acr` and `artifact-registry`."""
