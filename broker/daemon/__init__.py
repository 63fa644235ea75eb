"""Wiring: builds the running processes from their configs."""
