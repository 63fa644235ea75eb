"""One module per kind of credential: its config and its mint."""
