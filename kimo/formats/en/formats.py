DATETIME_FORMAT = "Y-m-d H:i:s"  # In the console, seconds matter.
