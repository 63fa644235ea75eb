"""What sources and attestors share when they call a cloud."""
