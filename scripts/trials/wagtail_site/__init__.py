"""A small Wagtail site, with images, menus and cached fragments."""
