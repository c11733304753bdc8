"""The pages that need no login: logging in, and getting a password."""

from datetime import timedelta
from typing import Any

from django import forms
from django.conf import settings
from django.contrib.auth.forms import SetPasswordForm
from django.contrib.auth.models import User
from django.contrib.auth.views import PasswordResetConfirmView
from django.http import HttpRequest, HttpResponse
from django.urls import reverse_lazy
from django.views.generic import FormView
from django.views.generic.base import ContextMixin
from unfold.forms import AuthenticationForm
from unfold.widgets import INPUT_CLASSES, UnfoldAdminTextInputWidget

from kimo.core.api.client_addresses import client_address
from kimo.core.db import throttle
from kimo.core.db.throttle import Limit
from projects import passwords
from projects.access import UserScope

WINDOW = timedelta(minutes=15)
# The first is the lowest, so that a single stranger cannot shut anyone out.
MOST_FOR_AN_ACCOUNT_FROM_AN_ADDRESS = 5
MOST_FOR_AN_ACCOUNT = 20
MOST_FROM_AN_ADDRESS = 50
MOST_LINKS_FROM_AN_ADDRESS = 20


class ThrottledForm(forms.Form):
    refusal: throttle.Throttled | None = None

    def take(self, limits: list[Limit]) -> None:
        try:
            throttle.take(limits)
        except throttle.Throttled as refusal:
            self.refusal = refusal
            raise forms.ValidationError(refusal.message) from None


def with_status(response: Any) -> HttpResponse:
    """429, for a page whose form was throttled."""
    form = (getattr(response, "context_data", None) or {}).get("form")
    if form and form.refusal:
        response.status_code = form.refusal.status
        response["Retry-After"] = form.refusal.retry_after_s
    return response


class LoginForm(ThrottledForm, AuthenticationForm):
    error_messages = {
        "invalid_login": "That name and password do not match.",
        "nowhere": "You are in no organization. Ask an owner to add you.",
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["username"].label = "Email or username"

    def clean_username(self) -> str:
        """A member's name is their address in lower case, however a phone has capitalized it."""
        typed = self.cleaned_data["username"]
        return typed if User.objects.filter(username=typed).exists() else typed.lower()

    def clean(self) -> dict[str, Any]:
        if self.errors:
            return self.cleaned_data
        account, address = self.cleaned_data["username"].lower(), client_address(self.request)
        limits = [
            Limit(f"login/both/{address}/{account}", MOST_FOR_AN_ACCOUNT_FROM_AN_ADDRESS, WINDOW),
            Limit(f"login/account/{account}", MOST_FOR_AN_ACCOUNT, WINDOW),
            Limit(f"login/address/{address}", MOST_FROM_AN_ADDRESS, WINDOW),
        ]
        self.take(limits)  # Beforehand, or guesses sent together would all get in under the limit.
        super().clean()
        throttle.give_back(limits)
        return self.cleaned_data

    def confirm_login_allowed(self, user: User) -> None:
        if UserScope.of_user(user).is_empty:
            raise forms.ValidationError(self.error_messages["nowhere"])


class AddressForm(ThrottledForm):
    email = forms.EmailField(widget=UnfoldAdminTextInputWidget({"autofocus": "", "autocomplete": "email"}))

    def __init__(self, client: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.client = client

    def clean(self) -> None:
        self.take([Limit(f"link/address/{self.client}", MOST_LINKS_FROM_AN_ADDRESS, WINDOW)])


class NewPasswordForm(SetPasswordForm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for field in self.fields.values():
            field.widget.attrs["class"], field.help_text = " ".join(INPUT_CLASSES), ""


class Door(ContextMixin):
    site: Any = None
    request: HttpRequest

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        own = {"title": "Choose a password", "has_mail_server": settings.HAS_MAIL_SERVER}
        return {**super().get_context_data(**kwargs), **self.site.each_context(self.request), **own}


class AskForLink(Door, FormView):
    form_class = AddressForm
    template_name = "console/ask_for_link.html"

    def get_form_kwargs(self) -> dict[str, Any]:
        return {**super().get_form_kwargs(), "client": client_address(self.request)}

    def form_valid(self, form: AddressForm) -> HttpResponse:
        passwords.mail_link(form.cleaned_data["email"])
        return self.render_to_response(self.get_context_data(form=form, is_sent=True))

    def form_invalid(self, form: AddressForm) -> HttpResponse:
        return with_status(super().form_invalid(form))


class ChoosePassword(Door, PasswordResetConfirmView):
    form_class = NewPasswordForm
    template_name = "console/choose_password.html"
    post_reset_login = True
    success_url = reverse_lazy("admin:index")
