"""The console's pages for tenants. Importing a module registers its admins."""

from projects.admin import keys, members, tenancies, users

__all__ = ["keys", "members", "tenancies", "users"]
