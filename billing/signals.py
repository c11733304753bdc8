from django.dispatch import Signal

# Every few seconds, in the porter. Like `ticked`, for what can wait that long.
books_kept = Signal()
