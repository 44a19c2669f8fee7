"""A small django-oscar shop, in the manner of its sandbox."""
