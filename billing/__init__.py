"""Prices, usage, spend caps, credits and invoices."""
