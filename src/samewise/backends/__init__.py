"""The runners. Each implements `Runner` in runner.py."""
