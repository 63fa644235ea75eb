"""The few Kubernetes API calls that nodecred makes."""
