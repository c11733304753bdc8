"""Challenge instances: one team's copy of a challenge, until its time runs out."""
