//! A Redis server, sentinel or cluster node.

use std::process::Command;

use super::client::CLOSED;
use super::{Process, Server, eventually, free_port};

pub struct Redis {
    pub process: Process,
    port: u16,
    flags: Vec<String>,
}

impl Server for Redis {
    fn port(&self) -> u16 {
        self.port
    }
}

impl Redis {
    pub fn start(flags: &[&str]) -> Self {
        Self::configured("", flags)
    }

    pub fn configured(config: &str, flags: &[&str]) -> Self {
        let mut redis = Self {
            process: Process::new(),
            port: free_port(),
            flags: flags.iter().map(|flag| flag.to_string()).collect(),
        };
        let basics = format!("bind 127.0.0.1\nport {}\n", redis.port);
        let storage = if flags.contains(&"--sentinel") {
            ""
        } else {
            "save \"\"\nenable-debug-command yes\nrepl-diskless-sync-delay 0\n"
        };
        std::fs::write(redis.process.path("redis.conf"), basics + storage + config).unwrap();
        redis.launch();
        redis
    }

    pub fn launch(&mut self) {
        let mut command =
            Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        self.process
            .spawn(command.current_dir(self.process.home()).arg("redis.conf").args(&self.flags));
        eventually(
            || matches!(&*self.call("PING"), reply if reply != CLOSED && !reply.starts_with("-LOADING")),
            true,
        );
    }

    pub fn kill(&mut self) {
        self.process.stop("KILL");
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn info(&self, field: &str) -> String {
        self.call("INFO all")
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
            .unwrap_or_default()
            .into()
    }

    pub fn soon_has(&self, key: &str) {
        eventually(|| self.call(&format!("EXISTS {key}")), "1");
    }

    pub fn replica(&self) -> Self {
        let replica = Self::start(&["--replicaof", "127.0.0.1", &self.port.to_string()]);
        eventually(|| replica.info("master_link_status"), "up");
        replica
    }
}
