"""What a count is made of: specs, options, operations, quantities and the module tree."""
