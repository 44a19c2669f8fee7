//! An address moves, and the server that it leaves keeps our connections open.

use crate::rig::*;

fn strict() -> String {
    format!("{PRODUCTS}consistency = 'strict'\n")
}

#[track_caller]
fn assert_fresh_or_failed(clients: &mut [Client], pg: &Postgres) {
    for version in 0..20 {
        pg.sql(&format!("update products set name = 'v{version}' where id = 1"));
        for reply in clients.iter_mut().map(|client| client.call("GET product:1")) {
            assert!(
                reply == format!("v{version}") || reply.starts_with('-'),
                "{reply} after v{version}"
            );
        }
    }
}

#[test]
fn a_demoted_redis_is_left() {
    let (world, nowhere) = (World::new(), free_port());
    let (new, address) = (world.redis.replica(), Relay::to(world.redis.port()));
    let settings = Settings::new(&format!("redis://127.0.0.1:{}", address.port))
        .postgres(&world.pg.url(), &strict());
    settings.succeed(&["setup"]);
    let fleet = [settings.start(), settings.start()];
    let mut clients = fleet.each_ref().map(Sidecar::client);
    fleet[0].cache("product:1", "p1");
    clients.iter_mut().for_each(|client| assert_eq!(client.call("GET product:1"), "p1"));
    new.soon_has("product:1");
    new.call("REPLICAOF NO ONE");
    address.redirect(new.port());
    world.redis.call(&format!("REPLICAOF 127.0.0.1 {nowhere}"));
    assert_fresh_or_failed(&mut clients, &world.pg);
    new.call("SET where new");
    clients.iter_mut().for_each(|client| eventually(|| client.call("GET where"), "new"));
    fleet.iter().for_each(Sidecar::settle);
    assert_fresh_or_failed(&mut clients, &world.pg);
}

#[test]
fn a_redis_that_is_left_running_as_a_primary_is_left() {
    let world = World::new();
    let (new, address) = (world.redis.replica(), Relay::to(world.redis.port()));
    let sidecar = Settings::new(&format!("redis://127.0.0.1:{}", address.port))
        .postgres(&world.pg.url(), &strict())
        .start();
    let mut client = sidecar.client();
    assert_eq!(client.call("GET where"), NIL);
    new.client().call("REPLICAOF NO ONE; SET where new");
    address.redirect(new.port());
    eventually(|| client.call("GET where"), "new");
    assert_fresh_or_failed(&mut [client], &world.pg);
}

#[test]
fn a_postgres_that_is_left_running_is_left() {
    for rest in [strict(), format!("changes = 'off'\n{PRODUCTS}ttl = '50ms'")] {
        let world = World::new();
        let address = Relay::to(world.pg.port);
        let url = format!("postgres://app@127.0.0.1:{}/shop", address.port);
        let settings = Settings::new(&world.redis.url()).postgres(&url, &rest);
        let fleet = [settings.start(), settings.start()];
        fleet.iter().for_each(|sidecar| sidecar.soon("GET product:1", "p1"));
        let new = world.pg.standby();
        new.as_superuser("select pg_promote()");
        new.sql("update products set name = 'new' where id <= 2");
        address.redirect(new.port);
        (1..)
            .zip(&fleet)
            .for_each(|(id, sidecar)| sidecar.soon(&format!("GET product:{id}"), "new"));
        if rest == strict() {
            assert_fresh_or_failed(&mut fleet.each_ref().map(Sidecar::client), &new);
        }
    }
}

#[test]
fn a_sidecar_whose_address_still_leads_to_the_old_primary_says_so_and_fails_strict_reads() {
    for leads_at_first in [false, true] {
        let world = World::new();
        let new = world.pg.standby();
        new.as_superuser("select pg_promote()");
        let early = leads_at_first.then(|| world.sidecar(&strict()));
        let ahead = Settings::new(&world.redis.url()).postgres(&new.url(), &strict()).start();
        let behind = early.unwrap_or_else(|| world.settings(&strict()).serve());
        eventually(|| behind.problems("feed").contains("another Postgres server"), true);
        assert!(ahead.leads());
        assert_fresh_or_failed(&mut [behind.client(), ahead.client()], &new);
    }
}

#[test]
fn a_pooler_that_is_pointed_elsewhere_fails_loads() {
    let world = World::new();
    let pooler = Pooler::start(&world.pg, "");
    let rest = format!("direct_url = '{}'\n{}", world.pg.url(), strict());
    let sidecar = Settings::new(&world.redis.url()).postgres(&pooler.url(), &rest).start();
    sidecar.cache("product:1", "p1");
    let standby = world.pg.standby();
    standby.as_superuser("select pg_wal_replay_pause()");
    pooler.repoint(&standby);
    assert_fresh_or_failed(&mut [sidecar.client()], &world.pg);
    assert_has(sidecar.problems("loads"), "is a standby");
    standby.as_superuser("select pg_promote(false)");
    eventually(|| sidecar.call("GET product:2").contains("lead to different servers"), true);
}

#[test]
fn of_several_hosts_the_primary_is_used() {
    let mut world = World::new();
    let standby = world.pg.standby();
    let url = format!(
        "postgres://app@127.0.0.1:{},127.0.0.1:{},127.0.0.1:{}/shop",
        free_port(),
        standby.port,
        world.pg.port
    );
    let sidecar = Settings::new(&world.redis.url()).postgres(&url, PRODUCTS).start();
    sidecar.cache("product:1", "p1");
    world.pg.process.stop("INT");
    standby.as_superuser("select pg_promote()");
    standby.sql("update products set name = 'new' where id = 1");
    sidecar.soon("GET product:1", "new");
}

#[test]
fn of_several_hosts_a_fenced_primary_is_left() {
    let world = World::new();
    let new = world.pg.standby();
    let url = format!(
        "postgres://app@127.0.0.1:{},127.0.0.1:{}/shop?target_session_attrs=read-write",
        world.pg.port, new.port
    );
    let sidecar = Settings::new(&world.redis.url()).postgres(&url, &strict()).start();
    sidecar.cache("product:1", "p1");
    world.pg.set("default_transaction_read_only", "on");
    new.as_superuser("select pg_promote()");
    new.sql("update products set name = 'new' where id = 1");
    sidecar.soon("GET product:1", "new");
}
