//! A shared tier takes clients over TLS. Its client here is another snowshed.

use crate::rig::*;

fn tier(redis: &Redis, files: &Process, more: &str) -> Sidecar {
    let at = files.home().display();
    let tls =
        format!("tls = {{ cert_file = '{at}/server.crt', key_file = '{at}/server.key'{more} }}");
    Settings::new(&redis.url()).top(&tls).start()
}

fn client_of(tier: &Sidecar, files: &Process, holder: Option<&str>) -> Sidecar {
    let at = files.home().display();
    let identity =
        holder.map(|it| format!("tls_cert_file = '{at}/{it}.crt'\ntls_key_file = '{at}/{it}.key'"));
    let settings = Settings::new(&format!("rediss://127.0.0.1:{}", tier.port()));
    settings
        .redis(&format!(
            "pooling = 'dedicated'\ntls_ca_file = '{at}/ours.crt'\n{}",
            identity.unwrap_or_default()
        ))
        .start()
}

#[test]
fn pipelines_large_values_and_pushes_pass_and_plain_text_does_not() {
    let (redis, files) = (Redis::start(&[]), Process::new());
    authority(files.home(), "ours", &[("server", "127.0.0.1")]);
    let tier = tier(&redis, &files, "");
    let (front, large) = (client_of(&tier, &files, None), "x".repeat(9 << 20));
    assert!(
        front.client().call(&format!("SET k {large}; GET k; GET k; INCR n"))
            == format!("OK; {large}; {large}; 1")
    );
    let mut listener = front.client();
    listener.call("SUBSCRIBE news");
    redis.call("PUBLISH news hello");
    assert_eq!(listener.read(), "[message, news, hello]");
    assert!(!tier.client().send("SET plain text").read_to_end().contains("OK"));
    eventually(|| tier.metric("tls_failures_total") >= 1.0, true);
    assert_eq!(redis.call("EXISTS plain"), "0");
}

#[test]
fn client_certificates_are_demanded_and_every_file_can_rotate() {
    let (redis, files) = (Redis::start(&[]), Process::new());
    let issue = || authority(files.home(), "ours", &[("server", "127.0.0.1"), ("app", "app")]);
    issue();
    authority(files.home(), "theirs", &[("stranger", "stranger")]);
    for kind in ["crt", "key"] {
        std::fs::copy(files.path(&format!("app.{kind}")), files.path(&format!("former.{kind}")))
            .unwrap();
    }
    let tier = tier(&redis, &files, &format!(", client_ca_file = {:?}", files.path("ours.crt")));
    let is_let_in = |holder| client_of(&tier, &files, holder).call("PING") == "PONG";
    assert_eq!([None, Some("stranger"), Some("former")].map(is_let_in), [false, false, true]);

    let front = client_of(&tier, &files, Some("app"));
    let mut connected = front.client();
    assert_eq!(connected.call("PING"), "PONG");
    std::fs::write(files.path("server.key"), "half written").unwrap();
    assert_eq!(front.call("PING"), "PONG");
    issue();
    front.soon("PING", "PONG");
    assert!(connected.call("PING") == "PONG" && !is_let_in(Some("former")));
}

#[test]
fn a_table_without_its_files_is_refused() {
    let refusal = |tls: &str| Settings::new("redis://127.0.0.1:1").top(tls).refusal();
    assert_has(refusal("tls = {}"), "needs both `cert_file` and `key_file`");
    assert_has(
        refusal("tls = { cert_file = '/no/crt', key_file = '/no/key' }"),
        "cannot read \"/no/crt\"",
    );
}
