"""The actor that starts, watches and replaces engines, and decides the version."""
