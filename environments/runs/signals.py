from django.dispatch import Signal

# With `workplace`, from its class: something has been done in it, so it is not idle.
used = Signal()
