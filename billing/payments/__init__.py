"""Cards, through Stripe. Without its keys, none of this does anything, and staff record payments."""
