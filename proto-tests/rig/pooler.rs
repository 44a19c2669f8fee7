//! PgBouncer, in transaction mode.

use std::path::Path;

use super::{Client, Postgres, Process, eventually, free_port, unprivileged};

pub struct Pooler {
    process: Process,
    port: u16,
    settings: String,
}

impl Pooler {
    pub fn start(pg: &Postgres, settings: &str) -> Self {
        let mut this =
            Self { process: Process::new(), port: free_port(), settings: settings.into() };
        this.configure(pg);
        let debian = Some("/usr/sbin/pgbouncer").filter(|path| Path::new(path).exists());
        let program = std::env::var("PGBOUNCER").unwrap_or(debian.unwrap_or("pgbouncer").into());
        this.process.spawn(unprivileged(program, this.process.home()).arg("pgbouncer.ini"));
        eventually(|| Client::connect(this.port).is_ok(), true);
        this
    }

    pub fn url(&self) -> String {
        format!("postgres://app@127.0.0.1:{}/shop", self.port)
    }

    /// Its clients stay connected.
    pub fn repoint(&self, pg: &Postgres) {
        self.configure(pg);
        self.process.signal("HUP");
        eventually(|| self.process.log().contains("SIGHUP"), true);
    }

    fn configure(&self, pg: &Postgres) {
        let config = format!(
            "[databases]\nshop = host=127.0.0.1 port={} user=app\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\n\
             unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n{}\n",
            pg.port, self.port, self.settings
        );
        std::fs::write(self.process.path("pgbouncer.ini"), config).unwrap();
    }
}
