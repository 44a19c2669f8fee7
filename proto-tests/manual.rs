//! Every config that the project shows can be loaded.

use std::path::{Path, PathBuf};
use std::process::Command;

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let found = |path: PathBuf| {
        if path.is_dir() {
            files(&path, extension)
        } else {
            Vec::from_iter(path.extension().is_some_and(|it| it == extension).then_some(path))
        }
    };
    entries.flat_map(found).collect()
}

#[test]
fn every_config_in_the_manual_loads() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let read = |path: PathBuf| std::fs::read_to_string(path).unwrap();
    let mut configs: Vec<_> = files(&root.join("docker"), "toml").into_iter().map(read).collect();
    for page in
        files(&root.join("docs"), "md").into_iter().chain([root.join("README.md")]).map(read)
    {
        configs.extend(
            page.split("```toml\n")
                .skip(1)
                .map(|rest| rest.split("```").next().unwrap().to_owned()),
        );
    }
    assert!(configs.len() >= 5);
    let tls = tempfile::tempdir().unwrap();
    crate::rig::authority(tls.path(), "ca", &[("tls", "localhost")]);
    for config in configs {
        let config = config.replace("/run/secrets/tls", tls.path().to_str().unwrap());
        let file = tempfile::NamedTempFile::new().unwrap();
        let secretless = config.lines().map(|line| {
            if line.starts_with("password_file") { "password_file = '/dev/null'" } else { line }
        });
        std::fs::write(&file, secretless.collect::<Vec<_>>().join("\n")).unwrap();
        // `top` reads the whole file, and then speaks only to the admin address.
        let arguments = [
            "top",
            "--admin",
            "unix:/nowhere",
            "--postgres",
            "postgres://app@127.0.0.1/shop",
            "--config",
        ];
        let output = Command::new(env!("CARGO_BIN_EXE_snowshed"))
            .args(arguments)
            .arg(file.path())
            .output()
            .unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(complaint.starts_with("error: no sidecar's admin port"), "{complaint}\n{config}");
    }
}
