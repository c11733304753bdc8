"""The console's pages for runs, terminals and files. Importing a module registers its admins."""

from environments.runs.admin import runs

__all__ = ["runs"]
