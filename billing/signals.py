"""The signal through which billing reaches payments, which it does not import."""

from django.dispatch import Signal

# Sent in a transaction with the organization locked, with `invoice` and `actor`, once `charge_at` has come.
invoice_chargeable = Signal()
