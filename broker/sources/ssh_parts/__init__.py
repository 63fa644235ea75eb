"""Parts of the kinds `ssh-certificate` and `ssh-static`."""
