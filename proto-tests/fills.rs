//! Which of an application's own fills stay, however they are spelt and wherever they arrive.

use crate::rig::*;

/// No miss expires during a test, and nobody waits for one.
const PATIENT: &str = "build_timeout = '10m'\nhold = '1ms'\n";
const STRICT: &str = "consistency = 'strict'\n";
/// As Django, django-redis, Rails, Laravel, Symfony, keyv and Spring send them, with the replies.
const SHAPES: [(&str, &str); 11] = [
    ("SET K old", "OK"),
    ("SET K old NX EX 9000", "OK"),
    ("set K old px 9000000 nx", "OK"),
    ("SET K old GET EXAT 9000000000", NIL),
    ("SETEX K 9000 old", "OK"),
    ("PSETEX K 9000000 old", "OK"),
    ("SETNX K old; PEXPIRE K 9000000", "1; "),
    ("MSET product:999 x K old; PERSIST K", "OK; "),
    ("MULTI; MSET K old; EXPIRE K 9000; EXEC", "OK; QUEUED; QUEUED; [OK, "),
    (
        "MULTI; SET K old PX 9000000; SET product:999 x PX 9000000; EXEC",
        "OK; QUEUED; QUEUED; [OK, OK]",
    ),
    ("MULTI; SETEX K 9000 old; EXEC; GETEX K PERSIST", "OK; QUEUED; [OK]; "),
];

/// Waits until the start of the feed no longer counts as a change.
fn await_quiet(world: &World, sidecar: &Sidecar) {
    eventually(
        || (sidecar.call("SET product:998 v"), world.redis.life("product:998")),
        ("OK".into(), -1),
    );
}

#[test]
fn a_late_fill_does_not_stay_in_any_shape_or_on_any_sidecar() {
    for (settings, longest) in [("", 1000), (STRICT, -2)] {
        let world = World::new();
        let fleet = [(); 2].map(|()| world.sidecar(&format!("{BUILT}{PATIENT}{settings}")));
        for (id, (shape, reply)) in (1..).zip(SHAPES.iter().chain(&SHAPES)) {
            let (key, mut reader) = (format!("product:{id}"), fleet[0].client());
            assert_eq!(reader.call(&format!("GET {key}")), NIL);
            world.pg.change_product(&world.redis, id);
            // Were the fill taken for this miss's, it would be kept.
            let mut writer = fleet[id as usize % 2].client();
            assert_eq!(writer.call(&format!("GET {key}")), NIL);
            let said = writer.call(&shape.replace(" K", &format!(" {key}")));
            assert!(said.starts_with(reply), "{shape}: {said}");
            let life = world.redis.life(&key);
            assert!(life != -1 && life <= longest, "{shape} left {life} ms");
        }
        assert!(fleet.iter().all(|it| !it.problems("fills").contains("judged only after")));
    }
}

#[test]
fn a_fill_is_refused_in_redis_before_its_sidecar_has_heard_of_the_change() {
    let world = World::new();
    let settings = format!("{BUILT}{PATIENT}{STRICT}");
    let fleet = [(); 2].map(|()| world.sidecar(&settings));
    let (mut reader, mut other) = (fleet[1].client(), fleet[0].client());
    assert_eq!(reader.call("GET product:1"), NIL);
    fleet[1].process.signal("STOP");
    world.pg.change_product(&world.redis, 1);
    assert_eq!(other.call("GET product:1"), NIL);
    reader.send("SET product:1 old");
    fleet[1].process.signal("CONT");
    assert_eq!((reader.read(), world.redis.life("product:1")), ("OK".into(), -2));
    // The fill that follows may be the late one, so only the next after that stays.
    assert_eq!(other.call("SET product:1 new; GET product:1; SET product:1 new"), "OK; (nil); OK");
    assert!((290_000..=600_000).contains(&world.redis.life("product:1")));
    fleet[1].soon("GET product:1", "new");
}

#[test]
fn a_writers_fill_is_suspect_before_its_sidecar_has_heard_of_the_change() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}build_timeout = '2s'"));
    await_quiet(&world, &sidecar);
    // The leader goes on deleting, while the stream goes unread.
    world.redis.call("ACL SETUSER default -xread");
    eventually(|| world.redis.call("ACL LOG").contains("xread"), true);
    world.pg.change_product(&world.redis, 1);
    assert_eq!(sidecar.client().call("SET product:1 old"), "OK");
    let life = world.redis.life("product:1");
    assert!(life != -1 && life <= 1000, "{life}");
}

#[test]
fn a_change_caps_fresh_fills_for_a_while_and_a_new_sidecar_knows_of_it() {
    let world = World::new();
    let settings = format!("{BUILT}build_timeout = '12s'");
    let first = world.sidecar(&settings);
    await_quiet(&world, &first);
    world.pg.change_product(&world.redis, 1);
    world.pg.change_product(&world.redis, 2);
    // From here on, only the stream tells of them.
    eventually(|| world.redis.call("KEYS snowshed:1:build:*"), "[]");
    let second = world.sidecar(&settings);
    second.client().call("GET product:1; SET product:1 new; EXPIRE product:1 9000");
    second.client().call("SET product:2 unasked; SET product:3 warmed EX 9000");
    let [asked, unasked, warmed] = [1, 2, 3].map(|id| world.redis.life(&format!("product:{id}")));
    assert!(
        (3000..=12_000).contains(&asked) && unasked != -1 && unasked <= 1000,
        "{asked} {unasked}"
    );
    assert!(warmed > 8_000_000, "{warmed}");
    eventually(
        || (second.call("SET product:2 warmed"), world.redis.life("product:2")),
        ("OK".into(), -1),
    );
    assert!(second.metric("client_fills_total") >= 4.0);
}

#[test]
fn a_late_fill_is_caught_after_a_purge_or_the_loss_of_its_record() {
    let world = World::new();
    let settings = format!("{BUILT}{PATIENT}{STRICT}");
    let fleet = [(); 2].map(|()| world.sidecar(&settings));
    assert_eq!(fleet[0].call("GET product:1"), NIL);
    world.pg.change_product(&world.redis, 1);
    let record = world.redis.list("KEYS snowshed:1:build:*:product:1").remove(0);
    world.redis.call(&format!("DEL {record}"));
    let late = "GET product:1; SET product:1 old; EXISTS product:1";
    assert_eq!(fleet[0].client().call(late), "(nil); OK; 0");

    assert_eq!(fleet[0].call("GET product:2"), NIL);
    world.redis.client().call("SET product:3 witness; SET product:3:views 7");
    world.pg.sql("alter table products alter name type varchar using 'new'");
    eventually(|| world.redis.call("EXISTS product:3"), "0");
    fleet.iter().for_each(Sidecar::settle);
    assert_eq!(fleet[1].client().call(&late.replace(":1", ":2")), "(nil); OK; 0");
    assert_eq!(world.redis.call("GET product:3:views"), "7");
}

#[test]
fn writes_that_cannot_be_taken_over_are_judged_afterwards() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}"));
    let shapes = [
        "MSET K old other x",
        "MULTI; SET K old; INCR n; EXEC",
        "WATCH other; MULTI; SET K old; EXEC",
        "EVAL return(redis.call('set',KEYS[1],'old')) 1 K",
        "APPEND K old",
    ];
    for (id, shape) in (1..).zip(shapes) {
        sidecar.call(&format!("GET product:{id}"));
        world.pg.change_product(&world.redis, id);
        let said = sidecar.client().call(&shape.replace(" K", &format!(" product:{id}")));
        assert!(!said.contains('-') && world.redis.life(&format!("product:{id}")) == -2, "{said}");
    }
    assert_eq!(world.redis.call("MGET other n"), "[x, 1]");
    assert_has(sidecar.problems("fills"), "judged only after Redis had stored it");
}

#[test]
fn replies_are_the_bytes_that_redis_would_send() {
    let (world, plain) = (World::new(), Redis::start(&[]));
    // A late heartbeat, or a miss that expires while its fill is on the way, would shorten a TTL.
    let sidecar = world.sidecar(&format!("{NO_FEED}{BUILT}{PATIENT}"));
    let commands = "SET K V,SET K V NX,SET K V XX GET,SET K V NX XX,SET K V EX 0,SET K V PX 9000000 GET,\
        SET K V KEEPTTL,SET K V EX x,SET K V IFEQ get,SET K V EXAT 1,SET K,SETEX K 9000 V,SETEX K -1 V,\
        PSETEX K 9000000 V,SETNX K V,MSET K V K V,MSET K V K,MSET K V other V,EXPIRE K 9000 NX,\
        EXPIRE K -1,PERSIST K,GETEX K,GETEX K EX 9000,GETEX K NO,DEL K K,RPUSH K V,TYPE K,STRLEN K,\
        GET K,MGET K K,MULTI,MULTI,MULTI,EXEC,EXEC,EXEC,EXEC,EXEC,DISCARD,WATCH K,SELECT 0,NOSUCH";
    let (commands, mut random): (Vec<_>, _) =
        (commands.split(',').collect(), fastrand::Rng::with_seed(1));
    for round in 0..200 {
        let mut lines = vec![format!("HELLO {}", 2 + round % 2), "ECHO start".into()];
        for _ in 0..random.usize(1..30) {
            let words = random.choice(&commands).unwrap().split(' ').map(|word| match word {
                "K" => format!("product:{}", random.u8(1..4)),
                "V" => ["OK", "1", "get"][random.usize(..3)].into(),
                word => word.into(),
            });
            lines.push(words.collect::<Vec<_>>().join(" "));
        }
        let script = lines.join("; ") + "; EXEC; QUIT";
        let [ours, theirs] = [sidecar.client(), plain.client()].map(|client| {
            client.sent(&script).read_to_end().split_once("start").unwrap().1.to_owned()
        });
        assert_eq!(ours, theirs, "{script}");
    }
    assert!(sidecar.status("/routes/0/fills/stored").as_u64() > Some(300));
    let large = "x".repeat(3 << 20);
    assert_eq!(
        sidecar.client().call(&format!("SET product:1 {large}; STRLEN product:1")),
        "OK; 3145728"
    );
}

#[test]
fn nothing_is_stored_that_the_clients_acl_forbids() {
    let users = "requirepass sesame\nuser app on >a ~product:1* +@all -setex -discard\n\
        user plain on >p ~product:* +get +set\nuser viewer on >v ~* +get +multi +exec\n";
    let (redis, pg) = (Redis::configured(users, &[]), Postgres::start(&[]));
    let url = format!("redis://:sesame@127.0.0.1:{}", redis.port());
    let sidecar =
        Settings::new(&url).postgres(&pg.url(), &format!("{BUILT}{PATIENT}{STRICT}")).start();
    let mut admin = redis.client();
    admin.call("AUTH sesame");
    for script in [
        "AUTH viewer v; SET product:1 v; MULTI; SET product:1 v; EXEC",
        "AUTH app a; SET product:2 v; SETEX product:1 9 v; MSET product:1 v product:2 v",
        "AUTH app a; MULTI; SET product:1 v; SET product:2 v; EXEC",
        "AUTH plain p; SETNX product:1 v; PEXPIRE product:1 9",
    ] {
        assert_eq!(sidecar.client().call(script), redis.client().call(script));
        assert_eq!(admin.call("KEYS product:*"), "[]");
    }
    let mut app = sidecar.client();
    let fill = "AUTH app a; GET product:1; MULTI; SET product:1 v; EXEC; GET product:1";
    assert_eq!(app.call(fill), "OK; (nil); OK; QUEUED; [OK]; v");
    assert_eq!(sidecar.problems("fills"), "");
    admin.call("ACL SETUSER app -set");
    assert_has(app.call("SET product:1 w"), "-NOPERM");
    let fill = "AUTH plain p; GET product:3; SET product:3 v; GET product:3; SET product:4 unasked";
    assert_eq!(sidecar.client().call(fill), "OK; (nil); OK; v; OK");
    assert_eq!(admin.call("MGET product:1 product:4"), "[v, (nil)]");
    assert_has(sidecar.problems("fills"), "+multi");
}

#[test]
fn a_fill_still_works_if_snowsheds_own_user_may_not_make_it() {
    let (redis, pg) =
        (Redis::configured("user own on >o ~* +@all -setex\n", &[]), Postgres::start(&[]));
    let settings = Settings::new(&format!("redis://own:o@127.0.0.1:{}", redis.port()));
    let settings = settings.postgres(&pg.url(), &format!("{BUILT}{PATIENT}"));
    assert_has(settings.fail(&["check"]), "ACL SETUSER own +setex");
    assert_eq!(redis.call("DBSIZE"), "0");
    redis.call("ACL SETUSER own +setex");
    let sidecar = settings.start();
    redis.call("ACL SETUSER own -setex");
    assert_eq!(
        sidecar.client().call("GET product:1; SETEX product:1 9000 v; GET product:1"),
        "(nil); OK; v"
    );
    assert_has(sidecar.problems("redis"), "snowshed check");
    // None of these is made twice.
    assert_eq!(
        sidecar.client().call(
            "GET product:2; MULTI; SETNX product:2 a; SETEX product:2 9 b; SETNX product:3 c; EXEC"
        ),
        "(nil); OK; QUEUED; QUEUED; QUEUED; [1, OK, 1]"
    );
}

#[test]
fn dependencies_local_copies_and_second_deletes() {
    let world = World::new();
    world.pg.sql("create table reviews (product int primary key, stars int)");
    let route = "depends_on = [{ table = 'reviews', columns = ['product'] }]\nlocal = true\n\
        delete_again_after = '1s'\n";
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}{route}"));
    let mut client = sidecar.client();
    client.call("GET product:1; SET product:1 old");
    eventually(
        || (client.call("GET product:1"), sidecar.served("local") > 0),
        ("old".into(), true),
    );
    world.pg.sql("insert into reviews values (1, 5)");
    assert_eq!(client.call("GET product:1; SET product:1 from-a-replica"), "(nil); OK");
    eventually(|| client.call("GET product:1"), NIL);
}

#[test]
fn missing_rows_get_absent_and_other_keys_are_left_alone() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}absent = {{ hex = '4e 3B' }}"));
    let mut client = sidecar.client();
    assert_eq!(client.call("MGET product:0 product:1 product:top"), "[N;, (nil), (nil)]");
    assert_eq!(client.call("SET product:top list; TTL product:top"), "OK; -1");
    world.pg.sql("insert into products values (0, 'born')");
    sidecar.soon("GET product:0", NIL);
    // The feed would never name this spelling.
    client.call("GET product:007; SET product:007 v");
    assert!(matches!(world.redis.life("product:007"), -2 | 0..=1000));
    assert_has(sidecar.problems("fills"), "{id:08}");
    let strict_about_keys =
        world.sidecar(&format!("{BUILT}{PATIENT}absent = 'N;'\ninvalid = 'absent'"));
    assert_eq!(strict_about_keys.call("GET product:abc"), "N;");
}

#[test]
fn misses_pass_the_budget_and_an_mget_counts_once() {
    let world = World::new();
    let limits = "max_queries_per_second = 1\ntimeout = '200ms'\n";
    let sidecar = world.sidecar(&format!("{limits}{BUILT}{PATIENT}"));
    let mut client = sidecar.client();
    assert_eq!(client.call("MGET product:1 product:2 product:3"), "[(nil), (nil), (nil)]");
    let reads: Vec<_> = (10..60).map(|id| format!("GET product:{id}")).collect();
    let replies = client.call(&reads.join("; "));
    let nils = replies.matches(NIL).count();
    assert!(nils < 10 && replies.matches("-TRYAGAIN").count() == 50 - nils, "{replies}");
    assert_eq!(sidecar.metric("queries_total"), 1.0 + nils as f64);
}

#[test]
fn one_reader_rebuilds_a_hot_key_and_its_add_replaces_the_value() {
    let world = World::new();
    let sidecar =
        world.sidecar(&format!("{BUILT}build_timeout = '1h'\nhold = '10m'\nrefresh_ahead = true"));
    world.redis.call("SET product:1 old EX 300");
    let (mut builder, mut other) = (sidecar.client(), sidecar.client());
    eventually(|| builder.call("GET product:1"), NIL);
    assert!((0..200).all(|_| other.call("GET product:1") == "old"));
    assert_eq!(builder.call("SET product:1 new NX EX 9000; SET product:1 newer NX"), "OK; (nil)");
    assert_eq!(sidecar.metric("refreshes_total"), 1.0);
}

#[test]
fn djangos_look_at_a_dropped_fill_is_not_held_and_leaves_the_key_fillable() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}build_timeout = '1h'\nhold = '1h'\n{STRICT}"));
    let mut django = sidecar.client();
    django.call("GET product:1");
    world.pg.change_product(&world.redis, 1);
    assert_eq!(django.call("SET product:1 old NX; GET product:1"), "OK; (nil)");
    assert_eq!(
        sidecar.client().call("GET product:1; SET product:1 new NX; GET product:1"),
        "(nil); OK; new"
    );
}

#[test]
fn a_transaction_that_has_not_run_closes_no_miss() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}"));
    let mut client = sidecar.client();
    client.call("GET product:1");
    world.pg.change_product(&world.redis, 1);
    client.call(
        "HELLO 3; WATCH other; SET other x; MULTI; SET product:1 v; EXEC; SET product:1 v XX",
    );
    assert_eq!(world.redis.open_misses("product:1", "stale_misses"), 1);
}

#[test]
fn a_nil_that_is_never_answered_expires_although_its_key_keeps_changing() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}build_timeout = '2s'\nhold = '1ms'\n{STRICT}"));
    let mut client = sidecar.client();
    client.call("GET product:1");
    let mut is_cached_between_changes = || {
        client.call("GET product:1");
        world.pg.change_product(&world.redis, 1);
        client.call("SET product:1 old; GET product:1; SET product:1 new");
        world.redis.call("EXISTS product:1") == "1"
    };
    assert!(!is_cached_between_changes());
    eventually(&mut is_cached_between_changes, true);
}

#[test]
fn a_nil_that_was_not_read_through_is_a_miss_all_the_same() {
    let world = World::new();
    let fleet = [(); 2].map(|()| world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}")));
    world.redis.call("SET product:999 there");
    let reads = [
        "GETEX K EX 600",
        "MULTI; GET K; EXEC",
        "MULTI; GETEX K; EXEC",
        "MULTI; PING; GET other; MGET product:999 K; GET product:999; EXEC",
        "MULTI; GET product:999; EXEC; MULTI; INCR n; GETEX K PERSIST; EXEC",
        "MULTI; GET K; SET K x XX; EXEC",
        "MULTI; GETEX K EX 600; SET K x XX; EXEC",
        "MULTI; GET K; SET K x EX 0; EXEC",
        "MULTI; SET K x; DEL K; GET K; EXEC",
    ];
    for (id, read) in (1..).zip(reads) {
        let key = format!("product:{id}");
        assert_has(fleet[0].client().call(&read.replace(" K", &format!(" {key}"))), NIL);
        world.pg.change_product(&world.redis, id);
        assert_eq!(fleet[1].call(&format!("GET {key}")), NIL);
        assert_eq!(fleet[1].call(&format!("SET {key} old")), "OK");
        assert_eq!(world.redis.life(&key), -2, "{read}");
    }
    assert_eq!(world.redis.call("KEYS snowshed:1:build:*:product:999"), "[]");
}

#[test]
fn a_destination_that_redis_does_not_list_as_a_key_is_judged() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}\ntype = 'any'"));
    let shapes = [
        "SELECT 3; SET K old; MOVE K 0",
        "SELECT 3; SET from old; COPY from K REPLACE db 0",
        "RPUSH list 1; SORT list LIMIT 0 1 BY store STORE K",
    ];
    for (id, shape) in (1..).zip(shapes) {
        sidecar.call(&format!("GET product:{id}"));
        world.pg.change_product(&world.redis, id);
        let said = sidecar.client().call(&shape.replace(" K", &format!(" product:{id}")));
        assert!(said.ends_with("; 1"), "{said}");
        assert_eq!(world.redis.life(&format!("product:{id}")), -2, "{shape}");
    }
}

#[test]
fn a_nil_that_its_own_transaction_fills_leaves_no_miss_open() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}"));
    for (id, read) in [(1, "GET"), (2, "GETEX")] {
        let key = format!("product:{id}");
        sidecar.client().call(&format!("MULTI; {read} {key}; SET {key} old; EXEC"));
        world.pg.change_product(&world.redis, id);
        let build = format!("GET {key}; SET {key} new; EXISTS {key}");
        assert_eq!(sidecar.client().call(&build), "(nil); OK; 1", "{read}");
    }
}

#[test]
fn a_move_that_redis_refuses_deletes_no_other_spelling() {
    let world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    world.redis.call("SET product:007 mine");
    assert_eq!(
        sidecar.client().call("SELECT 1; SET product:007 x; MOVE product:007 0"),
        "OK; OK; 0"
    );
    assert_eq!(world.redis.call("GET product:007"), "mine");
}

#[test]
fn a_key_that_is_respelt_on_its_way_to_another_database_is_judged_there() {
    let world = World::new();
    world.pg.sql("create table t (k numeric primary key)");
    let route = |db: u32| {
        format!("[[route]]\nkey = 't:{{k}}'\ndb = {db}\nloader = 'client'\ntable = 't'\n{PATIENT}")
    };
    let sidecar = world.sidecar(&format!("{}{}{STRICT}", route(1), route(0)));
    let moved = sidecar.client().call("SELECT 1; SET t:1.0 old; MOVE t:1.0 0");
    assert_eq!(moved, "OK; OK; 1");
    assert_eq!(world.redis.call("KEYS t:*"), "[]");
}
