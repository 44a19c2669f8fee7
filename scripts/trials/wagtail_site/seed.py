"""Fills the Wagtail site: a home page, three sections, and four pages in each."""

from wagtail.images.models import Image  # type: ignore[import-not-found]
from wagtail.models import Page, Site  # type: ignore[import-not-found]

from ..django_seed import add_users, picture
from .models import ContentPage, Footer, Person

add_users()
Footer.objects.create(text="Baked daily")
people = [Person.objects.create(name=name) for name in ("Olivia", "Roberta", "Lightnin")]


def add_page(parent: Page, slug: str) -> ContentPage:
    number = Image.objects.count() + 1
    image = Image(title=f"Picture {number}", file=picture(number))
    # Some images have no hash or no focal point, which leaves parts of their keys empty.
    if number % 4:
        image._set_image_file_metadata()
    if number % 3 == 0:
        image.focal_point_x = image.focal_point_y = 100
        image.focal_point_width = image.focal_point_height = 50
    image.save()
    page = ContentPage(title=slug.title(), slug=slug, body=f"About {slug}", show_in_menus=True)
    page.image, page.author = image, people[number % len(people)]
    parent.add_child(instance=page)
    page.save_revision().publish()
    return ContentPage.objects.get(pk=page.pk)


home = add_page(Page.get_first_root_node(), "bakery")
Site.objects.update(root_page=home, hostname="127.0.0.1")
for name in ("breads", "blog", "shops"):
    section = add_page(home, name)
    for n in range(1, 5):
        add_page(section, f"{name}-{n}")
