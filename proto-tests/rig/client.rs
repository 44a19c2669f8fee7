//! A RESP client that shows replies as text: `value`, `7`, `(nil)`, `-ERR ...`, `[a, b]`,
//! `>[push]`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use super::{NIL, PATIENCE};

pub const CLOSED: &str = "(closed)";

/// Words are split at spaces.
pub fn encode(line: &str) -> Vec<u8> {
    let words: Vec<_> =
        line.split(' ').map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
    format!("*{}\r\n{}", words.len(), words.concat()).into_bytes()
}

pub trait Server {
    fn port(&self) -> u16;

    fn client(&self) -> Client {
        Client::connect(self.port()).unwrap()
    }

    fn call(&self, line: &str) -> String {
        Client::connect(self.port()).map_or(CLOSED.into(), |mut client| client.call(line))
    }

    /// How many a key's build record holds, of `fresh_misses` or `stale_misses`.
    fn open_misses(&self, key: &str, kind: &str) -> u64 {
        let Some(name) = self.list(&format!("KEYS snowshed:1:build:*:{key}")).pop() else {
            return 0;
        };
        let record: serde_json::Value =
            serde_json::from_str(&self.call(&format!("GET {name}"))).unwrap_or_default();
        record[kind].as_object().into_iter().flatten().filter_map(|(_, count)| count.as_u64()).sum()
    }

    /// The key's time to live in ms: -1 if it has none, and -2 if there is no such key.
    fn life(&self, key: &str) -> i64 {
        self.call(&format!("PTTL {key}")).parse().unwrap()
    }

    /// A reply that is a flat list.
    fn list(&self, line: &str) -> Vec<String> {
        self.call(line)
            .trim_matches(['[', ']'])
            .split(", ")
            .filter(|item| !item.is_empty())
            .map(String::from)
            .collect()
    }
}

pub struct Client {
    pub stream: BufReader<TcpStream>,
}

impl Client {
    pub fn connect(port: u16) -> io::Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", port))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self { stream: BufReader::new(stream) })
    }

    pub fn write(&mut self, bytes: &[u8]) -> &mut Self {
        self.stream.get_mut().write_all(bytes).ok();
        self
    }

    /// Commands are split at `; `, and sent in one write.
    pub fn send(&mut self, lines: &str) -> &mut Self {
        self.write(&lines.split("; ").flat_map(encode).collect::<Vec<_>>())
    }

    /// One reply for each command, joined by `; `.
    pub fn call(&mut self, lines: &str) -> String {
        self.send(lines);
        lines.split("; ").map(|_| self.read()).collect::<Vec<_>>().join("; ")
    }

    pub fn sent(mut self, lines: &str) -> Self {
        self.send(lines);
        self
    }

    pub fn read(&mut self) -> String {
        let mut line = String::new();
        match self.stream.read_line(&mut line) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => panic!("no reply came"),
            Ok(0) | Err(_) => return CLOSED.into(),
            Ok(_) => {}
        }
        let (kind, rest) = line.trim_end().split_at(1);
        match (kind, rest.parse::<usize>()) {
            ("$" | "=", Ok(length)) => {
                let mut body = vec![0; length + 2];
                self.stream.read_exact(&mut body).map_or(CLOSED.into(), |()| {
                    String::from_utf8_lossy(&body[..length]).into_owned()
                })
            }
            ("*" | "~" | ">" | "%", Ok(length)) => {
                let items: Vec<_> =
                    (0..length * if kind == "%" { 2 } else { 1 }).map(|_| self.read()).collect();
                format!("{}[{}]", if kind == ">" { ">" } else { "" }, items.join(", "))
            }
            ("$" | "*" | "_", _) => NIL.into(),
            ("-", _) => format!("-{rest}"),
            _ => rest.into(),
        }
    }

    /// Everything until the server hangs up.
    pub fn read_to_end(&mut self) -> String {
        let mut bytes = Vec::new();
        let outcome = self.stream.read_to_end(&mut bytes);
        assert!(
            !outcome.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock),
            "still open after {}",
            bytes.escape_ascii()
        );
        bytes.escape_ascii().to_string()
    }

    pub fn is_closed(&mut self) -> bool {
        self.read() == CLOSED
    }
}
