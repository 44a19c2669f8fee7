"""A browser with cookies, which fetches pages and fills in forms."""

from __future__ import annotations

from collections.abc import Mapping
from html.parser import HTMLParser
from http.cookiejar import CookieJar
from urllib.error import HTTPError
from urllib.parse import urlencode, urljoin, urlsplit
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

from benchmarks.process import HOST
from benchmarks.report import InvalidRunError, require


class Forms(HTMLParser):
    """Each form's action, and the fields that a browser would send."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.found: list[tuple[str, dict[str, str]]] = []
        self._fields: dict[str, str] = {}
        self._select = self._textarea = ""
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = {name: value or "" for name, value in attrs}
        name, kind = given.get("name", ""), given.get("type")
        if tag == "form":
            self._fields = {}
            self.found.append((given.get("action", ""), self._fields))
        elif tag == "option" and self._select and "selected" in given:
            self._fields[self._select] = given.get("value", "")
        elif not name or "disabled" in given:
            return
        elif tag == "select":
            self._select = name
        elif tag == "textarea":
            self._textarea, self._fields[name] = name, ""
        elif tag == "input" and kind in ("checkbox", "radio"):
            if "checked" in given:
                self._fields[name] = given.get("value", "on")
        elif tag == "input" and kind not in ("submit", "file"):
            self._fields[name] = given.get("value", "")

    def handle_data(self, data: str) -> None:
        if self._textarea:
            self._fields[self._textarea] += data.removeprefix("\n")

    def handle_endtag(self, tag: str) -> None:
        if tag in ("select", "textarea"):
            self._select = self._textarea = ""
        elif tag == "form":
            self._fields = {}


class Visitor:
    def __init__(self, name: str, port: int) -> None:
        self.name = name
        self._site = f"http://{HOST}:{port}"
        self._jar = CookieJar()
        self._opener = build_opener(ProxyHandler({}), HTTPCookieProcessor(self._jar))

    def cookies(self) -> dict[str, str]:
        return {cookie.name: cookie.value or "" for cookie in self._jar}

    def get(self, path: str) -> str:
        return self.send("GET", path)

    def send(
        self, method: str, path: str, body: str = "", headers: Mapping[str, str] | None = None
    ) -> str:
        """Gives the page after any redirects. A refusal is a page too, but a crash is not."""
        request = Request(self._site + path, body.encode() or None, dict(headers or {}))
        request.method = method
        try:
            with self._opener.open(request, timeout=60) as response:
                return response.read().decode(errors="replace")
        except HTTPError as error:
            require(error.code < 500, f"{method} {path} gave {self.name} status {error.code}")
            return error.read().decode(errors="replace")
        except OSError as error:
            raise InvalidRunError(f"{method} {path} failed: {error}") from error

    def submit(self, path: str, changes: Mapping[str, str]) -> str:
        """Sends the page's first form that has the first of these fields."""
        field = next(iter(changes))
        for action, fields in Forms(self.get(path)).found:
            if field in fields:
                target = urlsplit(urljoin(self._site + path, action))
                address = f"{target.path}?{target.query}".rstrip("?")
                return self.send("POST", address, urlencode({**fields, **changes}))
        raise InvalidRunError(f"{path} shows {self.name} no form with {field}")
