"""The Wagtail site's addresses."""

from django.contrib.auth.views import LoginView  # type: ignore[import-not-found]
from django.urls import include, path  # type: ignore[import-not-found]

urlpatterns = [
    path("admin/", include("wagtail.admin.urls")),
    path("login/", LoginView.as_view(template_name="login.html", next_page="/")),
    path("", include("wagtail.urls")),
]
