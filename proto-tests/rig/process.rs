//! Child processes, their folders and their ports.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use tempfile::TempDir;

use super::eventually;

/// A port below the ephemeral range, locked against other tests until this process ends.
pub fn free_port() -> u16 {
    let locks = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ports");
    fs::create_dir_all(&locks).unwrap();
    loop {
        let port = fastrand::u16(10_000..15_000) + 5000 * (std::process::id() % 4) as u16;
        let lock = File::create(locks.join(port.to_string())).unwrap();
        if lock.try_lock().is_ok() && TcpListener::bind(("127.0.0.1", port)).is_ok() {
            rlimit::increase_nofile_limit(u64::MAX).unwrap();
            std::mem::forget(lock);
            return port;
        }
    }
}

/// Postgres and PgBouncer refuse to run as root, so then `home` and the command become nobody's.
pub fn unprivileged(program: impl AsRef<std::ffi::OsStr>, home: &Path) -> Command {
    const NOBODY: u32 = 65534;
    let mut command = Command::new(program);
    command.current_dir(home);
    if tempfile::tempfile().unwrap().metadata().unwrap().uid() == 0 {
        assert!(
            Command::new("chown").args(["-R", "65534:65534"]).arg(home).status().unwrap().success()
        );
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

pub struct Process {
    child: Option<Child>,
    home: TempDir,
}

impl Process {
    pub fn new() -> Self {
        let home = tempfile::Builder::new().prefix("snowshed-").tempdir().unwrap();
        fs::set_permissions(&home, fs::Permissions::from_mode(0o755)).unwrap();
        Self { child: None, home }
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home().join(name)
    }

    pub fn spawn(&mut self, command: &mut Command) {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let child =
            command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
        self.child = Some(child.unwrap_or_else(|error| {
            panic!("cannot start {command:?}: {error}; scripts/test installs the servers")
        }));
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap_or_default()).into_owned()
    }

    pub fn signal(&self, name: &str) {
        let id = self.child.as_ref().unwrap().id();
        assert!(
            Command::new("sh")
                .arg("-c")
                .arg(format!("kill -s {name} {id}"))
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn peak_kib(&self) -> u64 {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.child.as_ref().unwrap().id()))
                .unwrap();
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.as_mut().is_none_or(|child| child.try_wait().unwrap().is_some())
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually(|| self.has_ended(), true);
        self.child.take().unwrap().wait().unwrap()
    }

    pub fn stop(&mut self, signal: &str) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().ok();
            child.wait().ok();
        }
    }
}
