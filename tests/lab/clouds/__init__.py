"""Stand-ins for Azure and Google: fakes that check what the real services check, and fail in their shapes."""
