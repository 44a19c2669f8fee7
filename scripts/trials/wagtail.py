"""Wagtail, with django-redis: renditions, template fragments and `cached_db` sessions."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence

from .application import EDITOR, PASSWORD, DjangoApplication, Edit, Page, Ports
from .visitor import Visitor

SECTIONS = ("breads", "blog", "shops")


def page_id(slug: str) -> str:
    return f"(select id from wagtailcore_page where slug = '{slug}')"


def image_id(slug: str) -> str:
    return f"(select image_id from wagtail_site_contentpage where page_ptr_id = {page_id(slug)})"


class Wagtail(DjangoApplication):
    site = "trials.wagtail_site"
    packages = ("wagtail==7.4.*", "django-redis")
    cold_page = "/breads/"

    def seed(self, ports: Ports) -> None:
        shutil.rmtree(self.folder / "site_migrations", ignore_errors=True)
        (self.folder / "site_migrations").mkdir()
        (self.folder / "site_migrations/__init__.py").touch()
        self.call(self.python, "-m", "django", "makemigrations", "wagtail_site", ports=ports)
        super().seed(ports)

    def log_in(self, visitor: Visitor) -> None:
        visitor.submit("/login/", {"username": visitor.name, "password": PASSWORD})

    def is_logged_in(self, visitor: Visitor) -> bool:
        return f"Hello, {visitor.name}" in visitor.get("/")

    def browse(self, visitor: Visitor) -> None:
        visitor.get("/")
        for section in SECTIONS:
            visitor.get(f"/{section}/")
            for n in range(1, 5):
                visitor.get(f"/{section}/{section}-{n}/")

    def own_edits(self, mark: str) -> Sequence[Edit]:
        return [
            Edit(
                "publish a page",
                [Page("/breads/breads-1/", f"{mark} body"), Page("/breads/", f"{mark} title")],
            ),
            Edit("edit the footer", [Page("/", f"{mark} footer")]),
            Edit("rename a person", [Page("/blog/", f"{mark} person")]),
            Edit("retitle an image", [Page("/breads/breads-2/", f"{mark} image")]),
        ]

    def make(self, edit: str, mark: str, visitors: Mapping[str, Visitor]) -> None:
        page = {"title": f"{mark} title", "body": f"{mark} body", "action-publish": "yes"}
        path, fields = {
            "publish a page": ("pages/5/edit", page),
            "edit the footer": ("snippets/wagtail_site/footer/edit/1", {"text": f"{mark} footer"}),
            "rename a person": ("snippets/wagtail_site/person/edit/1", {"name": f"{mark} person"}),
            "retitle an image": ("images/4", {"title": f"{mark} image"}),
        }[edit]
        visitors[EDITOR].submit(f"/admin/{path}/", fields)

    def sql_edits(self) -> Sequence[Edit]:
        return [
            Edit(
                "retitle a section",
                [Page("/", "Card: Journal"), Page("/shops/", "Menu: Journal", "ann")],
                "update wagtailcore_page set title = 'Journal' where slug = 'blog'",
            ),
            Edit(
                "rewrite a body",
                [Page("/blog/blog-2/", "Rewritten")],
                "update wagtail_site_contentpage set body = 'Rewritten'"
                f" where page_ptr_id = {page_id('blog-2')}",
            ),
            Edit(
                "rename a person",
                [Page("/blog/", "by Renamed"), Page("/", "By Renamed")],
                "update wagtail_site_person set name = 'Renamed' where id = 2",
            ),
            Edit(
                "add a footer",
                [Page("/", "Closed on Sundays")],
                "insert into wagtail_site_footer (text) values ('Closed on Sundays')",
            ),
            Edit(
                "move a rendition's file",
                [Page("/shops/shops-1/", "moved.jpg")],
                "update wagtailimages_rendition set file = 'images/moved.jpg'"
                f" where filter_spec = 'width-200' and image_id = {image_id('shops-1')}",
            ),
            Edit(
                "retitle an image",
                [Page("/shops/shops-2/", "Shopfront"), Page("/shops/", "Shopfront")],
                "update wagtailimages_image set title = 'Shopfront'"
                f" where id = {image_id('shops-2')}",
            ),
            Edit(
                "change the site's port",
                [Page("/blog/", "127.0.0.1:8443/blog/")],
                "update wagtailcore_site set port = 8443",
            ),
            self.end_session("/", "Not logged in"),
        ]


APPLICATION = Wagtail
