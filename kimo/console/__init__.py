"""The console as a whole: its door, its sidebar and its front page. Each app has its own `admin.py`."""
