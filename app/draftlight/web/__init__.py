"""This part is the web server: its socket, the guard in front of it, and the routes that it mounts."""
