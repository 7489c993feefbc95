"""The SDK proper. `_async` is the source, and `_sync` is generated from it."""
