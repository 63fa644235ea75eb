"""Sinks push credentials to readers that cannot ask."""
