"""`kcache run`: one engine behind TLS on loopback, for a command and all its descendants."""
