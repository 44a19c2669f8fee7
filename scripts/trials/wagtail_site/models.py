"""The Wagtail site's pages and snippets."""

from __future__ import annotations

from django.db import models  # type: ignore[import-not-found]
from wagtail.models import Page, Site  # type: ignore[import-not-found]
from wagtail.snippets.models import register_snippet  # type: ignore[import-not-found]


@register_snippet
class Person(models.Model):
    name = models.CharField(max_length=100)


@register_snippet
class Footer(models.Model):
    text = models.CharField(max_length=200)


class ContentPage(Page):
    body = models.TextField(blank=True)
    image = models.ForeignKey("wagtailimages.Image", models.PROTECT, related_name="+")
    author = models.ForeignKey(Person, models.PROTECT, related_name="+")

    template = "page.html"
    content_panels = [*Page.content_panels, "body", "image", "author"]

    def get_context(self, request: object) -> dict[str, object]:
        # These queries are lazy, so they run only inside a fragment that has missed.
        return {
            **super().get_context(request),
            "menu": Site.find_for_request(request).root_page.get_children().live().in_menu(),
            "children": ContentPage.objects.child_of(self).live().order_by("path"),
            "footers": Footer.objects.all(),
        }
