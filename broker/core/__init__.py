"""What every door and source shares: callers, policy, the cache and the one service call."""
