"""The passes that turn a trace into quantities. Both engines share them."""
