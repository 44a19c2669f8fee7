"""Debian's MediaWiki, unpacked but not installed: its object cache and sessions are in Redis."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.process import HOST

from .application import EDITOR, GUESTS, LEAVER, MEMBERS, PASSWORD, Application, Edit, Page, Ports
from .visitor import Visitor

ARTICLES = ("Rye", "Spelt", "Barley", "Millet", "Oats")
USERS = 'mediawiki."user"'
PREFERENCES = "Special:Preferences"


def wiki(title: str) -> str:
    return f"/index.php?title={title}"


def rewrite(old: str, new: str) -> str:
    return f"update mediawiki.text set old_text = replace(old_text, '{old}', '{new}')"


class MediaWiki(Application):
    cold_page = wiki("Rye")
    not_cache = (
        *("*:MWSession:*", "*ChronologyProtector:*"),
        *("*:lock", "*|#|m", "*:messages:*:status"),
        *("*:throttler:*", "*:limiter:*", "*WRStats*", "*:stash-edit-recent:*"),
    )

    @property
    def _source(self) -> Path:
        return self.folder / "debian/usr/share/mediawiki"

    def install(self) -> None:
        root = self.folder / "debian"
        shutil.rmtree(root, ignore_errors=True)
        self.call("apt-get", "download", "mediawiki", "mediawiki-classes")
        for package in self.folder.glob("*.deb"):
            self.call("dpkg-deb", "--extract", package, root)
            package.unlink()
        for link in [path for path in root.rglob("*") if path.is_symlink()]:
            if (target := link.readlink()).is_absolute():
                link.unlink()
                link.symlink_to(root / target.relative_to("/"))

    def environment(self, ports: Ports) -> dict[str, str]:
        own = {"PHP_CLI_SERVER_WORKERS": "3", "MW_INSTALL_PATH": str(self._source)}
        return {**super().environment(ports), **own}

    def seed(self, ports: Ports) -> None:
        def maintain(script: str, *arguments: str | Path) -> None:
            self.call("php", self._source / f"maintenance/{script}.php", *arguments, ports=ports)

        database = f"--dbtype postgres --dbserver {HOST} --dbport {ports.postgres} --dbname shop"
        login = f"--dbuser app --installdbuser app --pass {PASSWORD} Trial {EDITOR}"
        maintain("install", "--confpath", self.files, *database.split(), *login.split())
        settings = self._source / "LocalSettings.php"
        settings.unlink(missing_ok=True)
        settings.symlink_to(Path(__file__).with_suffix(".php"))
        for name in (*MEMBERS, LEAVER):
            maintain("createAndPromote", name, PASSWORD)
        texts = {
            "Template:Grain": "A kind of grain",
            "MediaWiki:Sidebar": "* navigation\n** Rye|First grain\n** Oats|Last grain",
            "MediaWiki:Sitenotice": "Harvest is near",
        }
        for title, other in zip(ARTICLES, reversed(ARTICLES)):
            texts[title] = f"About {title}. {{{{Grain}}}} [[{other}]] [[Category:Grains]]"
        for title, text in texts.items():
            (self.files / f"{title}.txt").write_text(text)
        maintain("importTextFiles", "--user", EDITOR, *sorted(self.files.glob("*.txt")))
        maintain("runJobs")

    def command(self, ports: Ports) -> Sequence[str | Path]:
        return ["php", "-q", "-S", f"{HOST}:{ports.web}", "-t", self._source]

    def log_in(self, visitor: Visitor) -> None:
        visitor.submit(wiki("Special:UserLogin"), {"wpName": visitor.name, "wpPassword": PASSWORD})

    def is_logged_in(self, visitor: Visitor) -> bool:
        return 'id="pt-logout"' in visitor.get(wiki("Rye"))

    def browse(self, visitor: Visitor) -> None:
        titles = [*ARTICLES, "Category:Grains", "Rye&action=history", "Special:RecentChanges"]
        if visitor.name not in GUESTS:
            titles.append("Special:Watchlist")
        for title in titles:
            visitor.get(wiki(title))

    def own_edits(self, mark: str) -> Sequence[Edit]:
        return [
            Edit("edit an article", [Page(wiki("Rye"), f"{mark} article")]),
            Edit("edit the notice", [Page(wiki("Oats"), f"{mark} notice", "bob")]),
            Edit("set a real name", [Page(wiki(PREFERENCES), f"{mark} name", "ann")]),
        ]

    def make(self, edit: str, mark: str, visitors: Mapping[str, Visitor]) -> None:
        name, title, fields = {
            "edit an article": ("ann", "Rye&action=edit", {"wpTextbox1": f"{mark} article"}),
            "edit the notice": (
                EDITOR,
                "MediaWiki:Sitenotice&action=edit",
                {"wpTextbox1": f"{mark} notice"},
            ),
            "set a real name": ("ann", PREFERENCES, {"wprealname": f"{mark} name"}),
        }[edit]
        visitors[name].submit(wiki(title), fields)

    def sql_edits(self) -> Sequence[Edit]:
        return [
            Edit(
                "rewrite an article",
                [Page(wiki("Spelt"), "Rewritten"), Page(wiki("Spelt&action=raw"), "Rewritten")],
                rewrite("About Spelt", "Rewritten"),
            ),
            Edit(
                "rewrite a template",
                [Page(wiki("Oats"), "cereal")],
                rewrite("of grain", "of cereal"),
            ),
            Edit(
                "rewrite the sidebar", [Page(wiki("Rye"), "Best grain")], rewrite("First", "Best")
            ),
            Edit(
                "set a real name",
                [Page(wiki(PREFERENCES), "Robertson", "bob")],
                f"update {USERS} set user_real_name = 'Robertson' where user_name = 'Bob'",
            ),
            Edit(
                "promote a member",
                [Page(wiki("Barley"), 'id="ca-delete"', "cyd")],
                "insert into mediawiki.user_groups (ug_user, ug_group)"
                f" select user_id, 'sysop' from {USERS} where user_name = 'Cyd'",
            ),
            Edit(
                "protect an article",
                [Page(wiki("Millet"), 'id="ca-viewsource"', "ann")],
                "insert into mediawiki.page_restrictions (pr_page, pr_type, pr_level, pr_cascade)"
                " select page_id, 'edit', 'sysop', 0 from mediawiki.page"
                " where page_title = 'Millet'",
            ),
            Edit(
                "end a member's sessions",
                [Page(wiki("Rye"), 'id="pt-login"', LEAVER)],
                f"update {USERS} set user_token = md5('new') where user_name = 'Dee'",
            ),
        ]


APPLICATION = MediaWiki
