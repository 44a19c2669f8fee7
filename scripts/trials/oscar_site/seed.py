"""Fills the shop: seven categories, and twelve products with a picture and stock each."""

from django.core.management import call_command  # type: ignore[import-not-found]
from oscar.apps.catalogue import categories, models  # type: ignore[import-not-found]
from oscar.apps.partner.models import Partner  # type: ignore[import-not-found]

from ..django_seed import add_users, picture

TRAILS = ("Books > Fiction > Crime", "Books > Science", "Clothing > Shirts", "Clothing > Hats")

add_users()
kind = models.ProductClass.objects.create(name="Goods")
partner = Partner.objects.create(name="Warehouse")
leaves = [categories.create_from_breadcrumbs(trail) for trail in TRAILS]
for n in range(1, 13):
    product = kind.products.create(title=f"Item {n}", upc=f"upc{n}", description=f"About {n}")
    product.categories.add(leaves[n % len(leaves)])
    product.images.create(original=picture(n))
    product.stockrecords.create(partner=partner, partner_sku=n, price=10 + n, num_in_stock=500)
call_command("rebuild_index", interactive=False)
