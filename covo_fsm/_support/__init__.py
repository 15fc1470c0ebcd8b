"""Plumbing that knows nothing of agents: JSON, threads, SQLite and the terminal."""
