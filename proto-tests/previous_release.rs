//! A rollout from the previous release, and back. `scripts/test-rollout` builds that release.

use crate::rig::*;

/// Caches some rows on every sidecar, changes them, and waits for each to see that.
fn exercise(world: &World, fleet: &[&Sidecar], is_strict: bool, version: u32) {
    fleet.iter().for_each(|it| it.settle());
    let (value, born) = (format!("v{version}"), 2000 + version);
    for (sidecar, id) in fleet.iter().cycle().zip(1..=10) {
        sidecar.cache(
            &format!("product:{id}"),
            &world.pg.sql(&format!("select name from products where id = {id}")),
        );
    }
    world.pg.sql(&format!("update products set name = '{value}' where id <= 10; insert into products values ({born}, 'born')"));
    for sidecar in fleet {
        let (read, expected) = (
            format!("MGET product:1 product:10 product:{born}"),
            format!("[{value}, {value}, born]"),
        );
        if is_strict {
            assert_eq!(sidecar.call(&read), expected)
        } else {
            sidecar.soon(&read, &expected)
        }
    }
    eventually(|| stale_keys(&world.redis, &world.pg), [""; 0]);
    assert_eq!(world.redis.call("GET product:500"), "p500", "a stored key was lost");
}

#[test]
#[ignore = "needs PREVIOUS_BIN: run scripts/test-rollout"]
fn each_release_leads_in_turn_and_nothing_is_stale_or_lost() {
    let previous = std::env::var("PREVIOUS_BIN").expect("run scripts/test-rollout");
    for (changes, consistency) in [("logical", "strict"), ("outbox", "eventual")] {
        let (world, is_strict) = (World::new(), consistency == "strict");
        let route = format!(
            "changes = '{changes}'\n{PRODUCTS}consistency = '{consistency}'\ndelete_again_after = '2s'"
        );
        let (old, new) = (
            world.settings(&route).program(&previous),
            world.settings(&format!("fleet_queries_per_second = 500\n{route}")),
        );
        old.succeed(&["setup"]);
        let mut first = old.start();
        first.cache("product:500", "p500");
        let [mut second, mut third] = [new.start(), new.start()];
        assert!(first.leads());
        exercise(&world, &[&first, &second, &third], is_strict, 1);

        // A second delete that the old release owes is made by the new.
        first.call("DEL product:600");
        world.redis.call("SET product:600 p600");
        first.process.stop("TERM");
        eventually(|| second.leads() || third.leads(), true);
        eventually(|| world.redis.call("EXISTS product:600"), "0");
        let rolled_back = old.start();
        exercise(&world, &[&second, &third, &rolled_back], is_strict, 2);

        rolled_back.process.signal("STOP");
        second.process.stop("TERM");
        third.process.stop("KILL");
        world.pg.sql("update products set name = 'between' where id <= 10");
        rolled_back.process.signal("CONT");
        eventually(|| rolled_back.leads(), true);
        exercise(&world, &[&rolled_back], is_strict, 3);
        old.succeed(&["audit"]);

        // It replaces the outbox's function, which purges, and the old release must read its rows.
        new.succeed(&["setup"]);
        world.pg.change_product(&world.redis, 1);
    }
}

#[test]
#[ignore = "needs PREVIOUS_BIN: run scripts/test-rollout"]
fn the_previous_release_forgets_an_absence_that_a_partial_key_ends() {
    let (world, previous) = (World::new(), std::env::var("PREVIOUS_BIN").unwrap());
    let route = "[[route]]\nkey = 'named:{name}'\nquery = 'select id from products where upper(name) = $1'\ndepends_on = [{ table = 'products' }]";
    world.setup(route);
    let (new, old) = (world.sidecar(route), world.settings(route).program(&previous).start());
    eventually(|| (old.call("GET named:NEW"), old.served("negative") > 0), (NIL.to_owned(), true));
    eventually(|| world.redis.call("KEYS *lease*"), "[]");
    world.pg.sql("update products set name = 'new' where id = 1");
    assert!(new.leads());
    within(std::time::Duration::from_secs(20), || old.call("GET named:NEW"), "1");
}
