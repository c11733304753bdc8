"""The admin site, and the parts that its pages are built from. Each app has its own `admin.py`."""
