"""Meters, which turn a stream of operations into quantities. Both engines share them."""
