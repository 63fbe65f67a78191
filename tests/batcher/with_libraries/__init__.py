"""Tests that need NumPy, a driver or a server, which `make test-core` does not install."""
