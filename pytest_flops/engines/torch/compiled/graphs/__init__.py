"""Making the forward and backward graphs of compiled code, and running them under the count."""
