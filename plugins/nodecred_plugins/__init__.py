"""The shims. Standard library only, and as little of it as will do: start-up is nearly all of their run time."""
