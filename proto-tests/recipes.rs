//! Runs the manual's page of recipes: its schema, every route, and every line of its sessions.

use crate::rig::*;

const PAGE: &str = include_str!("../docs/routes.md");

fn blocks(language: &str) -> String {
    let opening = format!("```{language}\n");
    PAGE.split(&opening).skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
}

#[test]
fn every_recipe_does_what_it_shows_on_both_feeds() {
    for changes in ["logical", "outbox"] {
        let world = World::new();
        world.pg.sql(&format!("drop table products; {}", blocks("sql")));
        let config = format!("changes = '{changes}'\n{}", blocks("toml"));
        world.setup(&config);
        let settings = world.settings(&config);
        settings.succeed(&["check"]);
        let (sidecar, sessions) = (settings.start(), blocks("text"));
        let (mut lines, mut reads) = (sessions.lines(), 0);
        while let Some(line) = lines.next() {
            match line.split_once("> ").expect(line) {
                ("sql", sql) => drop(world.pg.sql(sql)),
                (_, command) => {
                    sidecar.soon(command, lines.next().unwrap());
                    reads += 1;
                }
            }
        }
        assert!(reads >= PAGE.matches("\n## ").count());
        settings.succeed(&["audit"]);
    }
}
