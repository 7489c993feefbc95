# Generated from _async/__init__.py by generate_sync.py. Do not edit.
"""The SDK proper. `_async` is the source, and `_sync` is generated from it."""
