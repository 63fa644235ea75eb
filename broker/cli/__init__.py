"""The `nodecred` command. Commands import what they need when they run, to keep the others quick."""
