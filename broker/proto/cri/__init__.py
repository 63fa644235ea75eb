"""Generated from protos/runtime/v1."""
