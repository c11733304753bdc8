from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import path
from django.views.static import serve

from book.models import Entry


def entries(request: HttpRequest) -> HttpResponse:
    """List the entries, or add one."""
    if text := request.POST.get("text"):
        Entry.objects.create(text=text)
        return redirect("/")
    return render(request, "entries.html", {"entries": Entry.objects.order_by("id")})


urlpatterns = [
    path("", entries),
    path("logo.png", serve, {"path": "logo.png", "document_root": settings.ROOT}),
]
