"""Django's pages for users and groups, for staff."""

from typing import Any

from django.apps import apps
from django.contrib import admin
from django.contrib.auth import admin as auth_admin
from django.contrib.auth.models import Group, User
from django.db.models import QuerySet
from unfold import forms as unfold_forms

from kimo.console.permissions import ScopedAdmin
from kimo.console.scopes import get_user_scope
from projects import lifecycle

admin.site.unregister([User, Group])


@admin.register(User)
class UserAdmin(auth_admin.UserAdmin, ScopedAdmin):
    icon, sidebar = "person", ("Staff", 30)
    about = "A user is a person who can log in."
    list_display = ["username", "email", "is_staff", "is_active", "last_login"]
    form = unfold_forms.UserChangeForm
    add_form = unfold_forms.UserCreationForm
    change_password_form = unfold_forms.AdminPasswordChangeForm

    def save_model(self, request: Any, obj: Any, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        lifecycle.announce_access_change(obj, actor=get_user_scope(request).actor)

    def formfield_for_dbfield(self, db_field: Any, request: Any, **kwargs: Any) -> Any:
        if db_field.name == "is_staff":  # Django's own text says that nobody else can log in.
            kwargs["help_text"] = "Their permissions apply in every organization. Members do not need this."
        return super().formfield_for_dbfield(db_field, request, **kwargs)


class PermissionAppFilter(admin.SimpleListFilter):
    """Filters groups by the app in which they have a permission."""

    title, parameter_name = "area of its permissions", "area"

    def lookups(self, request: Any, model_admin: Any) -> Any:
        labels = {model._meta.app_label for model in apps.get_models() if admin.site.is_registered(model)}
        return [(label, label) for label in sorted(labels)]

    def queryset(self, request: Any, queryset: QuerySet[Any]) -> QuerySet[Any]:
        groups = Group.objects.filter(permissions__content_type__app_label=self.value())
        return queryset.filter(pk__in=groups) if self.value() else queryset


@admin.register(Group)
class GroupAdmin(auth_admin.GroupAdmin, ScopedAdmin):
    icon, sidebar = "badge", ("Staff", 40)
    about = "A group gives several staff users the same permissions."
    list_filter = [PermissionAppFilter]
