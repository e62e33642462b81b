"""Plain code that looks at envs. It patches nothing and needs no Ray."""
