//! A Postgres server with a database `shop`, owned by `app`, who can replicate but is no superuser.

use std::path::PathBuf;

use ::postgres::{Client, NoTls, SimpleQueryMessage};

use super::{Process, Server, eventually, free_port, unprivileged};

const SCHEMA: &str = "
    create table products (id bigint primary key, name text);
    insert into products select i, 'p' || i from generate_series(1, 1000) i;
    create function gated(value text) returns text language plpgsql
        as 'begin perform pg_advisory_xact_lock_shared(1); return value; end';";

pub struct Postgres {
    pub process: Process,
    pub port: u16,
    settings: Vec<String>,
}

fn program(name: &str) -> PathBuf {
    let debian = || {
        std::fs::read_dir("/usr/lib/postgresql")
            .ok()?
            .flatten()
            .map(|version| version.path().join("bin"))
            .max()
    };
    std::env::var_os("PG_BIN").map(PathBuf::from).or_else(debian).unwrap_or_default().join(name)
}

fn column(client: &mut Client, sql: &str) -> Vec<String> {
    let messages = client.simple_query(sql).unwrap_or_else(|error| panic!("{sql}: {error:?}"));
    let first = |message: &SimpleQueryMessage| {
        if let SimpleQueryMessage::Row(row) = message {
            Some(row.get(0).unwrap_or_default().into())
        } else {
            None
        }
    };
    messages.iter().filter_map(first).collect()
}

impl Postgres {
    pub fn start(settings: &[&str]) -> Self {
        let this = Self::from_tool(
            "initdb",
            &[
                "-N",
                "-A",
                "trust",
                "-U",
                "postgres",
                "-E",
                "UTF8",
                "--no-locale",
                "--wal-segsize=1",
            ],
            settings,
        );
        let mut root = this.connect_as("postgres", "postgres").unwrap();
        for sql in [
            "create role app login replication password 'se/sa:me'",
            "create database shop owner app",
            "create extension pg_stat_statements",
        ] {
            column(&mut root, sql);
        }
        this.sql(SCHEMA);
        this
    }

    /// Makes `shop` anew in another encoding.
    pub fn recreate_in(&self, encoding: &str) {
        let mut root = self.connect_as("postgres", "postgres").unwrap();
        column(&mut root, "drop database shop with (force)");
        column(
            &mut root,
            &format!("create database shop owner app template template0 encoding '{encoding}'"),
        );
        self.sql(SCHEMA);
    }

    /// `prelude` is a shell command that runs first.
    pub fn psql_connects(&self, prelude: &str, url: &str) -> bool {
        let mut psql = std::process::Command::new("sh");
        psql.arg("-c")
            .arg(format!("{prelude}\nexec \"$0\" -Xwc '' \"$1\""))
            .arg(program("psql"))
            .arg(url);
        psql.output().unwrap().status.success()
    }

    pub fn standby(&self) -> Self {
        Self::from_tool(
            "pg_basebackup",
            &[
                "-R",
                "-N",
                "-c",
                "fast",
                "-U",
                "postgres",
                "-h",
                "127.0.0.1",
                "-p",
                &self.port.to_string(),
            ],
            &[],
        )
    }

    pub fn pause_replay(&self) {
        self.as_superuser("select pg_wal_replay_pause()");
        eventually(|| self.as_superuser("select pg_get_wal_replay_pause_state()"), "paused");
    }

    pub fn resume_replay(&self) {
        self.as_superuser("select pg_wal_replay_resume()");
    }

    fn from_tool(tool: &str, flags: &[&str], settings: &[&str]) -> Self {
        let mut this = Self {
            process: Process::new(),
            port: free_port(),
            settings: settings.iter().map(|it| format!("--{it}")).collect(),
        };
        let made = unprivileged(program(tool), this.process.home())
            .args(flags)
            .args(["-D", "data"])
            .output();
        let made = made.unwrap_or_else(|error| {
            panic!("cannot run {tool}: {error}; scripts/test installs Postgres")
        });
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        let config = this.process.path("data/postgresql.conf");
        let limited = std::fs::read_to_string(&config).unwrap() + "max_slot_wal_keep_size = 1GB\n";
        std::fs::write(config, limited).unwrap();
        this.launch();
        this
    }

    pub fn launch(&mut self) {
        let mut command = unprivileged(program("postgres"), self.process.home());
        command.args([
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-k",
            "",
            "-F",
            "-p",
            &self.port.to_string(),
        ]);
        command.args([
            "--wal_level=logical",
            "--shared_buffers=16MB",
            "--shared_preload_libraries=pg_stat_statements",
        ]);
        self.process.spawn(command.args(&self.settings));
        eventually(|| self.connect_as("postgres", "postgres").is_ok(), true);
    }

    pub fn url(&self) -> String {
        format!("postgres://app@127.0.0.1:{}/shop", self.port)
    }

    fn connect_as(&self, user: &str, database: &str) -> Result<Client, ::postgres::Error> {
        Client::connect(
            &format!("host=127.0.0.1 port={} user={user} dbname={database}", self.port),
            NoTls,
        )
    }

    pub fn connect(&self) -> Client {
        self.connect_as("app", "shop").unwrap()
    }

    /// Runs `sql` and leaves the session open.
    pub fn session(&self, sql: &str) -> Client {
        let mut client = self.connect();
        column(&mut client, sql);
        client
    }

    pub fn superuser_session(&self, sql: &str) -> Client {
        let mut client = self.connect_as("postgres", "shop").unwrap();
        column(&mut client, sql);
        client
    }

    pub fn column(&self, sql: &str) -> Vec<String> {
        column(&mut self.connect(), sql)
    }

    /// The first value, if there is one.
    pub fn sql(&self, sql: &str) -> String {
        self.column(sql).into_iter().next().unwrap_or_default()
    }

    pub fn as_superuser(&self, sql: &str) -> String {
        column(&mut self.connect_as("postgres", "shop").unwrap(), sql)
            .into_iter()
            .next()
            .unwrap_or_default()
    }

    pub fn set(&self, name: &str, value: &str) {
        self.as_superuser(&format!("alter system set {name} = '{value}'"));
        self.as_superuser("select pg_reload_conf()");
        eventually(|| self.as_superuser(&format!("show {name}")), value);
    }

    /// Writes WAL until Postgres gives the durable slot up.
    pub fn lose_slot(&self) {
        self.set("max_slot_wal_keep_size", "1MB");
        let status = || {
            self.as_superuser(
                "select pg_logical_emit_message(true, '', ''), pg_switch_wal(); checkpoint",
            );
            self.sql("select wal_status from pg_replication_slots")
        };
        eventually(status, "lost");
        self.set("max_slot_wal_keep_size", "1GB");
    }

    /// How many queries have loaded products, by Postgres's own count.
    pub fn loads(&self) -> u64 {
        self.statements(r"query ~ '\mproducts\M.*\mlimit\M'")
    }

    /// How many statements have run that meet a condition on `pg_stat_statements`.
    pub fn statements(&self, condition: &str) -> u64 {
        let sql =
            format!("select coalesce(sum(calls), 0) from pg_stat_statements where {condition}");
        column(&mut self.connect_as("postgres", "postgres").unwrap(), &sql)[0].parse().unwrap()
    }

    /// Changes a product, and waits until the leader has deleted its key from `redis`.
    pub fn change_product(&self, redis: &impl Server, id: u32) {
        redis.call(&format!("SET product:{id} witness"));
        self.sql(&format!("update products set name = name || '+' where id = {id}"));
        eventually(|| redis.call(&format!("EXISTS product:{id}")), "0");
    }

    /// Holds up every load that calls `gated`, until the result is dropped.
    pub fn close_gate(&self) -> Client {
        self.session("select pg_advisory_lock(1)")
    }

    /// Keeps the leader from hearing of any change while `action` runs, which must be brief.
    pub fn holding_the_feed<T>(&self, action: impl FnOnce() -> T) -> T {
        let sender = self.sql("select active_pid from pg_replication_slots");
        let signal = |name: &str| {
            let mut kill = std::process::Command::new("sh");
            assert!(
                kill.args(["-c", &format!("kill -s {name} {sender}")]).status().unwrap().success()
            );
        };
        signal("STOP");
        let outcome = action();
        signal("CONT");
        outcome
    }

    pub fn waiting_for(&self, event: &str) -> String {
        self.as_superuser(&format!(
            "select count(*) from pg_stat_activity where wait_event ilike '{event}'"
        ))
    }

    pub fn await_gated_loads(&self, count: usize) {
        eventually(|| self.waiting_for("advisory"), count.to_string());
    }
}

impl Drop for Postgres {
    /// A killed postmaster would leave its children and shared memory behind.
    fn drop(&mut self) {
        if !self.process.has_ended() {
            self.process.stop("QUIT");
        }
    }
}
