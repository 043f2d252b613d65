"""Sequences -> results, on one device."""
