"""Card payments through Stripe. Without Stripe's keys this app is idle, and staff record payments."""
