"""The checks behind `nodecred doctor`."""
