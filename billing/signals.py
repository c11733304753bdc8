from kimo.core.signals import Nudge

# Every few seconds, in the porter. Like `ticked`, for what can wait that long.
books_kept = Nudge()
