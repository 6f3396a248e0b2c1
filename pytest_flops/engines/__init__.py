"""One engine for each framework, and the choice between them."""
