"""The pages that need no login: logging in, and getting a password."""

from datetime import timedelta
from typing import Any

from allauth.account.utils import perform_login
from django import forms
from django.conf import settings
from django.contrib.auth.forms import SetPasswordForm
from django.contrib.auth.models import User
from django.contrib.auth.views import LoginView, PasswordResetConfirmView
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
from projects.access import Scope
from projects.models import find_user_by_email

WINDOW = timedelta(minutes=15)
# The first limit is the lowest, so that an attacker at one address cannot lock an account.
MAX_LOGINS_PER_ACCOUNT_AND_ADDRESS = 5
MAX_LOGINS_PER_ACCOUNT = 20
MAX_LOGINS_PER_ADDRESS = 50
MAX_LINKS_PER_ADDRESS = 20


class ThrottledForm(forms.Form):
    throttle_error: throttle.Throttled | None = None

    def count_attempt(self, limits: list[Limit]) -> None:
        """Count an attempt against the limits. Over a limit, keep the error and raise ValidationError."""
        try:
            throttle.count_attempt(limits)
        except throttle.Throttled as error:
            self.throttle_error = error
            raise forms.ValidationError(error.message) from None


def add_throttle_status(response: Any) -> HttpResponse:
    """Return the response, with status 429 and Retry-After if the form that it shows was throttled."""
    form = (getattr(response, "context_data", None) or {}).get("form")
    if form and form.throttle_error:
        response.status_code = form.throttle_error.status
        response["Retry-After"] = form.throttle_error.retry_after_s
    return response


class LoginForm(ThrottledForm, AuthenticationForm):
    error_messages = {
        "invalid_login": "That name and password do not match.",
        "no_organization": "You are in no organization. Ask an owner to add you.",
        "single_sign_on": "Your access comes from single sign-on, so sign in with that.",
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["username"].label = "Email or username"

    def clean_username(self) -> str:
        """Return the username of the account that has this name or, alone, this email address."""
        typed = self.cleaned_data["username"]
        self.account = User.objects.filter(username=typed).first() or find_user_by_email(typed)
        return self.account.get_username() if self.account else typed.lower()

    def clean(self) -> dict[str, Any]:
        """Authenticate the user. Failed attempts are limited by account, by address, and by both."""
        if self.errors:
            return self.cleaned_data
        account, address = self.cleaned_data["username"].lower(), client_address(self.request)
        if self.account:  # With the password's hash in its name, a count begins anew after a reset.
            account += f"/{self.account.password}"
        limits = [
            Limit(f"login/both/{address}/{account}", MAX_LOGINS_PER_ACCOUNT_AND_ADDRESS, WINDOW),
            Limit(f"login/account/{account}", MAX_LOGINS_PER_ACCOUNT, WINDOW),
            Limit(f"login/address/{address}", MAX_LOGINS_PER_ADDRESS, WINDOW),
        ]
        self.count_attempt(limits)  # First, or concurrent guesses would all pass under the limit.
        super().clean()
        throttle.refund_attempt(limits)
        return self.cleaned_data

    def confirm_login_allowed(self, user: User) -> None:
        if Scope.for_user(user).is_empty:
            raise forms.ValidationError(self.error_messages["no_organization"])
        if needs_single_sign_on(user):
            raise forms.ValidationError(self.error_messages["single_sign_on"])


def needs_single_sign_on(user: User) -> bool:
    """Return whether the user has a role from a sign-in rule, which only the provider can confirm."""
    return bool(settings.OIDC) and not user.is_staff and user.memberships.filter(is_from_rule=True).exists()


class ConsoleLoginView(LoginView):
    """The login page. It goes on to ask for a code if the account has a second factor."""

    form_class = LoginForm
    template_name = "console/login.html"

    def form_valid(self, form: Any) -> HttpResponse:
        return perform_login(self.request, form.get_user(), redirect_url=self.get_success_url())

    def form_invalid(self, form: Any) -> HttpResponse:
        return add_throttle_status(super().form_invalid(form))


class PasswordLinkForm(ThrottledForm):
    """Asks for the email address to send a password link to. Requests are limited by client address."""

    email = forms.EmailField(widget=UnfoldAdminTextInputWidget({"autofocus": "", "autocomplete": "email"}))

    def __init__(self, client: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.client = client

    def clean(self) -> None:
        self.count_attempt([Limit(f"link/address/{self.client}", MAX_LINKS_PER_ADDRESS, WINDOW)])


class NewPasswordForm(SetPasswordForm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for field in self.fields.values():
            field.widget.attrs["class"], field.help_text = " ".join(INPUT_CLASSES), ""


class SiteContextMixin(ContextMixin):
    """Gives a password page the admin site's context, which its layout needs."""

    site: Any = None
    request: HttpRequest

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        own = {"title": "Choose a password", "has_mail_server": settings.HAS_MAIL_SERVER}
        return {**super().get_context_data(**kwargs), **self.site.each_context(self.request), **own}


class PasswordLinkView(SiteContextMixin, FormView):
    form_class = PasswordLinkForm
    template_name = "console/ask_for_link.html"

    def get_form_kwargs(self) -> dict[str, Any]:
        return {**super().get_form_kwargs(), "client": client_address(self.request)}

    def form_valid(self, form: PasswordLinkForm) -> HttpResponse:
        passwords.send_password_link(form.cleaned_data["email"])
        return self.render_to_response(self.get_context_data(form=form, is_sent=True))

    def form_invalid(self, form: PasswordLinkForm) -> HttpResponse:
        return add_throttle_status(super().form_invalid(form))


class ChoosePasswordView(SiteContextMixin, PasswordResetConfirmView):
    form_class = NewPasswordForm
    template_name = "console/choose_password.html"
    success_url = reverse_lazy("admin:index")

    def form_valid(self, form: Any) -> HttpResponse:
        """Save the password and log the user in, with a code if they have a second factor."""
        to_console = super().form_valid(form)
        return to_console if needs_single_sign_on(form.user) else perform_login(self.request, form.user)
