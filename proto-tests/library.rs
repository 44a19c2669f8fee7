//! redis-rs with its default settings. `clients/run` does the same for other languages' clients.

use redis::Commands;

use crate::rig::*;

#[test]
fn redis_rs_reads_through_pipelines_transacts_and_subscribes() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{SLOW}{PRODUCTS}"));
    for protocol in ["resp2", "resp3"] {
        let client = redis::Client::open(format!(
            "redis://127.0.0.1:{}/?protocol={protocol}",
            sidecar.port()
        ))
        .unwrap();
        let mut crowd: Vec<_> = (0..30).map(|_| client.get_connection().unwrap()).collect();
        crowd
            .iter_mut()
            .for_each(|each| assert_eq!(each.get::<_, String>("product:1").unwrap(), "p1"));
        assert!(world.redis.info("connected_clients").parse::<u32>().unwrap() < 15);

        let [connection, listener, ..] = &mut crowd[..] else { unreachable!() };
        let read: (String, Option<String>) =
            redis::pipe().get("product:2").get("product:5000").query(connection).unwrap();
        assert_eq!(read, ("p2".into(), None));
        let counts: (u32, u32) = redis::transaction(connection, &[protocol], |on, pipe| {
            pipe.incr(protocol, 1).incr(protocol, 1).query(on)
        })
        .unwrap();
        assert_eq!(counts, (1, 2));
        let mut subscription = listener.as_pubsub();
        subscription.subscribe("news").unwrap();
        connection.publish::<_, _, ()>("news", "hello").unwrap();
        assert_eq!(subscription.get_message().unwrap().get_payload::<String>().unwrap(), "hello");
    }
}
