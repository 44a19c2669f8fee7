"""The accounts and pictures that both Django sites are seeded with."""

from io import BytesIO

from django.contrib.auth.models import User  # type: ignore[import-not-found]
from django.core.files.images import ImageFile  # type: ignore[import-not-found]
from PIL import Image  # type: ignore[import-not-found]

from .application import EDITOR, LEAVER, MEMBERS, PASSWORD


def add_users() -> None:
    User.objects.create_superuser(EDITOR, f"{EDITOR}@example.com", PASSWORD)
    for name in (*MEMBERS, LEAVER):
        User.objects.create_user(name, f"{name}@example.com", PASSWORD)


def picture(number: int) -> ImageFile:
    data = BytesIO()
    Image.new("RGB", (400, 300), (number * 20 % 256, 90, 160)).save(data, "JPEG")
    return ImageFile(data, name=f"picture{number}.jpg")
