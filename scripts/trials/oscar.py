"""django-oscar, with Django's Redis cache: category URLs, thumbnails and `cached_db` sessions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .application import EDITOR, MEMBERS, PASSWORD, DjangoApplication, Edit, Page
from .visitor import Visitor

CATALOGUE = "/catalogue/"
CATEGORIES = ("books_1", "books/fiction/crime_3", "books/science_4", "clothing/shirts_6")


def item(number: int) -> str:
    return f"{CATALOGUE}item-{number}_{number}/"


class Oscar(DjangoApplication):
    site = "trials.oscar_site"
    packages: Sequence[str] = ("django-oscar[sorl-thumbnail]==4.2.*", "redis", "whoosh")
    cold_page = item(4)

    def log_in(self, visitor: Visitor) -> None:
        fields = {"login-username": f"{visitor.name}@example.com", "login-password": PASSWORD}
        visitor.submit("/accounts/login/", {**fields, "login_submit": "Log In"})

    def is_logged_in(self, visitor: Visitor) -> bool:
        return f"{visitor.name}@example.com" in visitor.get("/accounts/profile/")

    def browse(self, visitor: Visitor) -> None:
        # Each visitor sees a different third of the products.
        first = sum(visitor.name.encode()) % 3 + 1
        visitor.get(CATALOGUE)
        for category in CATEGORIES[first % 2 :: 2]:
            visitor.get(f"{CATALOGUE}category/{category}/")
        for number in range(first, 13, 3):
            visitor.get(item(number))
        visitor.submit(item(first), {"quantity": "1"})
        visitor.get("/basket/")

    def own_edits(self, mark: str) -> Sequence[Edit]:
        return [
            Edit(
                "edit a product", [Page(item(1), f"{mark} item"), Page(CATALOGUE, f"{mark} item")]
            ),
            Edit("edit a category", [Page(CATALOGUE, f"{mark} hats")]),
            Edit("edit a profile", [Page("/accounts/profile/", mark, MEMBERS[0])]),
        ]

    def make(self, edit: str, mark: str, visitors: Mapping[str, Visitor]) -> None:
        catalogue = "/dashboard/catalogue"
        name, path, fields = {
            "edit a product": (EDITOR, f"{catalogue}/products/1/", {"title": f"{mark} item"}),
            "edit a category": (
                EDITOR,
                f"{catalogue}/categories/7/update/",
                {"name": f"{mark} hats"},
            ),
            "edit a profile": (MEMBERS[0], "/accounts/profile/edit/", {"first_name": mark}),
        }[edit]
        visitors[name].submit(path, fields)

    def sql_edits(self) -> Sequence[Edit]:
        return [
            Edit(
                "change a category's slug",
                [Page(item(1), "books/physics_4"), Page(CATALOGUE, "books/physics_4")],
                "update catalogue_category set slug = 'physics' where id = 4",
            ),
            Edit(
                "change an ancestor's slug",
                [Page(item(4), "reading/fiction/crime_3")],
                "update catalogue_category set slug = 'reading' where id = 1",
            ),
            Edit(
                "retitle a product",
                [Page(item(5), "Retitled"), Page(CATALOGUE, "Retitled", "ann")],
                "update catalogue_product set title = 'Retitled' where id = 5",
            ),
            Edit(
                "change a price",
                [Page(item(6), "77.77")],
                "update partner_stockrecord set price = 77.77 where product_id = 6",
            ),
            Edit(
                "add a review",
                [Page(item(7), "Splendid")],
                "insert into reviews_productreview (product_id, score, title, body, name, email,"
                " homepage, status, total_votes, delta_votes, date_created)"
                " values (7, 5, 'Splendid', 'Truly', 'Eve', '', '', 1, 0, 0, now())",
            ),
            Edit(
                "move the thumbnails",
                [Page(item(8), "/media/moved/"), Page(CATALOGUE, "/media/moved/")],
                """update thumbnail_kvstore set value = replace(value, '"cache/', '"moved/')""",
            ),
            Edit(
                "rename a member",
                [Page("/accounts/profile/", "Robertson", "bob")],
                "update auth_user set last_name = 'Robertson' where username = 'bob'",
            ),
            self.end_session("/basket/", 'id="login_link"'),
        ]


APPLICATION = Oscar
