//! Finds a password in `.pgpass`. Invariant: the file is read for each connection, so a password
//! that is rotated there takes effect.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::target::{Host, Target};

pub fn pgpass_password(target: &Target, host: &Host) -> Option<Vec<u8>> {
    let named = target.url.get("passfile").map(PathBuf::from);
    let path = named.or_else(|| Some(std::env::home_dir()?.join(".pgpass")))?;
    // libpq ignores a file that others can read.
    path.metadata().ok().filter(|file| file.permissions().mode() & 0o077 == 0)?;
    let file = std::fs::read(path).ok()?;
    let find = |name| find(&file, [name, &host.port, target.database(), &target.user]);
    find(&host.name).or_else(|| host.name.starts_with('/').then(|| find("localhost"))?)
}

fn find(file: &[u8], wanted: [&str; 4]) -> Option<Vec<u8>> {
    let lines = file.split(|byte| *byte == b'\n').filter(|line| !line.starts_with(b"#"));
    lines.map(|line| fields(line.strip_suffix(b"\r").unwrap_or(line))).find_map(|fields| {
        let fits = |(field, wanted): (&Vec<u8>, &str)| field == b"*" || field == wanted.as_bytes();
        fields.get(4).filter(|_| fields.iter().zip(wanted).all(fits)).cloned()
    })
}

fn fields(line: &[u8]) -> Vec<Vec<u8>> {
    let (mut fields, mut field, mut bytes) = (Vec::new(), Vec::new(), line.iter().copied());
    while let Some(byte) = bytes.next() {
        match byte {
            b':' => fields.push(std::mem::take(&mut field)),
            b'\\' => field.push(bytes.next().unwrap_or(byte)),
            _ => field.push(byte),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_line_that_fits_gives_the_password() {
        let file = b"#*:*:*:*:no\ndb:1:*:other:no\n\\:\\:1:*:shop:app:a\\:\\\\\xe9\r\n*:*:*:*:last";
        assert_eq!(super::find(file, ["::1", "1", "shop", "app"]).unwrap(), b"a:\\\xe9");
        assert_eq!(super::find(file, ["db", "1", "shop", "app"]).unwrap(), b"last");
    }
}
