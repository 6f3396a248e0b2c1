"""Fits the estimates of time to public measurements, and scores them and the allocator."""
