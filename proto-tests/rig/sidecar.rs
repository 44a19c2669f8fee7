//! The snowshed binary. A test fails if a sidecar of its has panicked.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use super::{Process, Server, eventually, free_port};

#[derive(Clone, Default)]
pub struct Settings {
    top: String,
    redis: String,
    rest: String,
    /// A shell command that runs first.
    prelude: String,
    program: Option<String>,
}

impl Settings {
    pub fn new(redis_url: &str) -> Self {
        // A loaded test machine can keep Redis silent for longer than the default allows.
        Self { redis: format!("url = '{redis_url}'\ntimeout = '30s'\n"), ..Self::default() }
    }

    pub fn top(self, lines: &str) -> Self {
        Self { top: format!("{}{lines}\n", self.top), ..self }
    }

    pub fn redis(self, lines: &str) -> Self {
        let earlier = if lines.starts_with("timeout") {
            self.redis.replace("timeout = '30s'", "")
        } else {
            self.redis
        };
        Self { redis: format!("{earlier}{lines}\n"), ..self }
    }

    pub fn with_default_timeouts(self) -> Self {
        Self { redis: self.redis.replace("timeout = '30s'", ""), ..self }
    }

    pub fn postgres(self, url: &str, rest: &str) -> Self {
        Self { rest: format!("[postgres]\nurl = '{url}'\n{rest}\n"), ..self }
    }

    pub fn routes(self, routes: &str) -> Self {
        Self { rest: routes.into(), ..self }
    }

    pub fn after(self, prelude: &str) -> Self {
        Self { prelude: prelude.into(), ..self }
    }

    /// Another build of snowshed.
    pub fn program(self, path: &str) -> Self {
        Self { program: Some(path.into()), ..self }
    }

    fn write(&self, process: &Process) -> PathBuf {
        let path = process.path("snowshed.toml");
        std::fs::write(&path, format!("{}[redis]\n{}{}", self.top, self.redis, self.rest)).unwrap();
        path
    }

    /// Runs a subcommand. Gives its exit code, and its stdout followed by its stderr.
    pub fn command(&self, arguments: &[&str]) -> (i32, String) {
        let output =
            self.prepare(&Process::new(), arguments, |mut command| command.output().unwrap());
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(!text.contains("panicked"), "{text}");
        (output.status.code().unwrap(), text)
    }

    #[track_caller]
    pub fn succeed(&self, arguments: &[&str]) -> String {
        let (code, text) = self.command(arguments);
        assert_eq!(code, 0, "{text}");
        text
    }

    #[track_caller]
    pub fn fail(&self, arguments: &[&str]) -> String {
        let (code, text) = self.command(arguments);
        assert_eq!(code, 1, "{text}");
        text
    }

    fn prepare<T>(
        &self,
        process: &Process,
        arguments: &[&str],
        run: impl FnOnce(Command) -> T,
    ) -> T {
        let path = self.write(process);
        let mut command = Command::new("sh");
        command
            .arg("-c")
            .arg(format!("{}\nexec \"$0\" \"$@\"", self.prelude))
            .arg(self.program.as_deref().unwrap_or(env!("CARGO_BIN_EXE_snowshed")));
        command.args(arguments).arg("--config").arg(path);
        run(command)
    }

    /// Starts a subcommand, and does not wait for it.
    pub fn spawn(&self, arguments: &[&str]) -> Process {
        let mut process = Process::new();
        let mut command = self.prepare(&process, arguments, |command| command);
        process.spawn(&mut command);
        process
    }

    /// Does not wait for it to serve.
    pub fn launch(&self) -> Sidecar {
        let (mut process, port, admin) = (Process::new(), free_port(), free_port());
        let [listen, admin_address] = [port, admin].map(|port| format!("127.0.0.1:{port}"));
        let listen = ["--listen", &listen].into_iter().filter(|_| !self.top.contains("listen"));
        let arguments: Vec<_> =
            ["run", "--admin", &admin_address].into_iter().chain(listen).collect();
        let mut command = self.prepare(&process, &arguments, |command| command);
        process.spawn(&mut command);
        Sidecar { process, port, admin, first_purges: 0.0 }
    }

    /// Waits until it serves, however its feed stands.
    pub fn serve(&self) -> Sidecar {
        let mut sidecar = self.launch();
        eventually(|| sidecar.process.has_ended() || sidecar.http("/readyz") == "ok\n", true);
        assert!(!sidecar.process.has_ended(), "it did not start");
        sidecar
    }

    /// Waits until its feed and filters are ready too.
    pub fn start(&self) -> Sidecar {
        let mut sidecar = self.serve();
        sidecar.settle();
        if sidecar.status("/routes/0").is_object() {
            sidecar.first_purges = sidecar.metric("purges_total");
        }
        sidecar
    }

    /// What it says as it refuses to start.
    pub fn refusal(&self) -> String {
        let mut sidecar = self.launch();
        assert_eq!(sidecar.process.wait().code(), Some(1));
        sidecar.process.log()
    }
}

pub struct Sidecar {
    pub process: Process,
    port: u16,
    pub admin: u16,
    first_purges: f64,
}

impl Server for Sidecar {
    fn port(&self) -> u16 {
        self.port
    }
}

impl Sidecar {
    pub fn http(&self, path: &str) -> String {
        let mut response = String::new();
        if let Ok(mut stream) = TcpStream::connect(("127.0.0.1", self.admin)) {
            stream
                .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
                .and_then(|()| stream.read_to_string(&mut response))
                .ok();
        }
        response.split_once("\r\n\r\n").unwrap_or_default().1.into()
    }

    /// The part of `/status` at a JSON pointer.
    pub fn status(&self, pointer: &str) -> Value {
        serde_json::from_str::<Value>(&self.http("/status"))
            .unwrap_or_default()
            .pointer(pointer)
            .cloned()
            .unwrap_or_default()
    }

    /// How many of the first route's reads were served this way.
    pub fn served(&self, how: &str) -> u64 {
        self.status(&format!("/routes/0/served/{how}")).as_u64().unwrap()
    }

    /// The same over all routes.
    pub fn all_served(&self, how: &str) -> u64 {
        self.status("/routes")
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|it| it["served"][how].as_u64())
            .sum()
    }

    /// The sum of a metric's samples.
    pub fn metric(&self, name: &str) -> f64 {
        let page = self.http("/metrics");
        let samples = page
            .lines()
            .filter_map(|line| line.strip_prefix("snowshed_")?.strip_prefix(name))
            .filter(|rest| rest.starts_with([' ', '{']));
        samples
            .map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .reduce(|a, b| a + b)
            .expect(name)
    }

    /// The messages of one kind of problem.
    pub fn problems(&self, kind: &str) -> String {
        let all = self.status("/problems");
        let of_kind = all.as_array().unwrap().iter().filter(|problem| problem["kind"] == kind);
        of_kind.map(|problem| problem["message"].as_str().unwrap()).collect()
    }

    /// Reads `key` until Redis holds it as `value`, for longer than a test lasts.
    #[track_caller]
    pub fn cache(&self, key: &str, value: &str) {
        let lasts = || self.call(&format!("TTL {key}")).parse().is_ok_and(|ttl: i64| ttl > 100);
        eventually(|| (self.call(&format!("GET {key}")), lasts()), (value.to_owned(), true));
    }

    pub fn rewrite(&self, settings: &Settings) {
        settings.write(&self.process);
    }

    #[track_caller]
    pub fn reload(&self, settings: &Settings) {
        let before = self.metric("reloads_total");
        self.rewrite(settings);
        self.process.signal("HUP");
        eventually(|| self.metric("reloads_total"), before + 1.0);
    }

    /// How many it has finished since it first settled.
    pub fn later_purges(&self) -> f64 {
        self.metric("purges_total") - self.first_purges
    }

    pub fn leads(&self) -> bool {
        self.status("/feed/leader") == true
    }

    #[track_caller]
    pub fn settle(&self) {
        let is_settled = |status: &Value| {
            let is_built = |route: &Value| route["filter"] == "off" || route["filter"] == "ready";
            (status["feed"]["state"] == "off" || status["feed"]["state"] == "live")
                && status["routes"].as_array().unwrap().iter().all(is_built)
        };
        eventually(
            || {
                Some(self.status(""))
                    .filter(|status| !is_settled(status))
                    .map(|status| status.to_string())
            },
            None,
        );
    }

    #[track_caller]
    pub fn soon(&self, line: &str, expected: &str) {
        eventually(|| self.call(line), expected);
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        let log = self.process.log();
        if std::thread::panicking() {
            eprintln!("the sidecar on {} logged:\n{log}", self.port);
        } else {
            assert!(!log.contains("panicked"), "{log}");
        }
    }
}
