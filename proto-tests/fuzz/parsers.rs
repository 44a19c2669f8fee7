//! Each of snowshed's own parsers, with inputs to start from and what must hold for any input.
//!
//! Invariant: no check opens a file or a socket.

use std::collections::HashSet;

use bytes::{Bytes, BytesMut};
use snowshed::config::{Config, PostgresUrl, RedisUrl, RouteId};
use snowshed::key::{KeyCodec, Kind, Template};
use snowshed::postgres::{Decoder, PendingBatch, Watch};
use snowshed::redis::Commands;
use snowshed::resp::{
    self, ReplyScanner, Request, RequestLimits, RequestScanner, Value, Violation,
};

pub struct Parser {
    pub check: fn(&[u8]),
    pub samples: &'static [&'static [u8]],
}

pub const PARSERS: [Parser; 8] = [
    Parser { check: requests, samples: &[b"*2\r\n$3\r\nGET\r\n$1\r\nk\r\nSET 'a b' \"\\x41\"\r\n"] },
    Parser { check: replies, samples: &[b"*3\r\n$1\r\na\r\n$-1\r\n:7\r\n|1\r\n+a\r\n#t\r\n%1\r\n_\r\n=5\r\ntxt:a\r\n"] },
    Parser {
        check: command_table,
        samples: &[b"*1\r\n*10\r\n+get\r\n:2\r\n*0\r\n:1\r\n:1\r\n:1\r\n*0\r\n*0\r\n*1\r\n*4\r\n\
                     +begin_search\r\n*4\r\n+type\r\n+index\r\n+spec\r\n*2\r\n+index\r\n:1\r\n\
                     +find_keys\r\n*4\r\n+type\r\n+range\r\n+spec\r\n*6\r\n\
                     +lastkey\r\n:-1\r\n+keystep\r\n:1\r\n+limit\r\n:2\r\n*0\r\n\0get 2 a b\r\n"],
    },
    Parser {
        check: replication_messages,
        samples: &[b"R\0\0\0\x01s\0t\0d\0\x01\x01id\0\0\0\0\0\0\0\0\0\xffI\0\0\0\x01N\0\x01t\0\0\0\x017\xffT\0\0\0\x01\0\0\0\0\x01"],
    },
    Parser { check: snapshot, samples: &[b"5:9:5,7"] },
    Parser { check: keys, samples: &[b"a:{x}:{y}\0a:007:b", b"{x}\0A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"] },
    Parser {
        check: urls,
        samples: &[
            b"postgres://u:p%40@[::1]:5,h/db?sslmode=require&options=-c%20a%3Db",
            b"host=h port=5 password='a \\' b' dbname=d",
            b"rediss://u:p@h:1/2",
            b"redis+sentinel://a:1,b:2/primary/0",
            b"redis+cluster://a:1,b",
        ],
    },
    Parser {
        check: config,
        samples: &[b"memory = '1MiB'\n[postgres]\nurl = 'postgres://a@h/d'\ntimeout = '1s'\n\
                     [[route]]\nkey = 'p:{id}'\ntable = 't'\nttl = '5m'\njitter = '10%'\n\
                     [[route]]\nkey = 'q:{id}'\nquery = 'select $1'\ndepends_on = [{ table = 't', columns = ['id'] }]"],
    },
];

/// The requests in `input`, and what ended them, when it arrives `step` bytes at a time.
fn scan_requests(input: &[u8], step: usize) -> (Vec<Request>, Option<Violation>) {
    let limits = RequestLimits { max_bytes: 1 << 20, authenticated: true };
    let (mut scanner, mut buffer, mut found) =
        (RequestScanner::default(), BytesMut::new(), Vec::new());
    for piece in input.chunks(step) {
        buffer.extend_from_slice(piece);
        loop {
            match scanner.next(&mut buffer, limits) {
                Ok(Some(request)) => found.push(request),
                Ok(None) => break,
                Err(violation) => return (found, Some(violation)),
            }
        }
    }
    (found, None)
}

fn requests(input: &[u8]) {
    let whole = scan_requests(input, usize::MAX);
    assert_eq!(whole, scan_requests(input, 1));
    for request in whole.0 {
        // Redis must read the same words from it as we do.
        assert_eq!(request, Request::new(&request.words().collect::<Vec<_>>()));
    }
}

fn replies(mut input: &[u8]) {
    while let Ok(Some(length)) = ReplyScanner::default().scan(input) {
        let mut scanner = ReplyScanner::default();
        assert!((0..length).all(|end| scanner.scan(&input[..end]) == Ok(None)));
        assert_eq!(scanner.scan(input), Ok(Some(length)));
        let (frame, rest) = input.split_at(length);
        assert!(
            resp::elements(frame).into_iter().flatten().map(<[u8]>::len).sum::<usize>() < length
        );
        assert!(resp::bulk_body(frame).is_none_or(|body| body.len() < length));
        Value::decode(&Bytes::copy_from_slice(frame));
        input = rest;
    }
}

fn halves(input: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = input.splitn(2, |byte| *byte == 0);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

fn command_table(input: &[u8]) {
    let (reply, sent) = halves(input);
    let commands = Commands::parse(&Value::decode(&Bytes::copy_from_slice(reply)));
    for request in scan_requests(sent, usize::MAX).0 {
        for key in commands
            .find(&request)
            .filter(|spec| spec.accepts(&request))
            .iter()
            .flat_map(|spec| spec.keys(&request))
        {
            assert!(request.words().any(|word| word == key.name));
        }
    }
}

fn replication_messages(input: &[u8]) {
    let (route, columns) = (RouteId::sequence().next().unwrap(), vec!["id".into()]);
    let watches = [Watch {
        route,
        dependency: 0,
        relations: [1].into(),
        columns,
        padded: Vec::new(),
        identity: vec!["id".into()],
        read: Some(vec!["id".into()]),
        needs_old_rows: true,
    }];
    let (mut decoder, mut changes) = (Decoder::default(), HashSet::new());
    for message in input.split(|byte| *byte == 0xff) {
        decoder.decode(message, &watches, &mut changes).ok();
    }
    assert!(changes.len() <= input.len());
}

fn snapshot(input: &[u8]) {
    let mut batch = <PendingBatch>::new(0);
    batch.note_transaction(7);
    batch.note_snapshot(&String::from_utf8_lossy(input));
    assert!(!batch.is_visible() || input.iter().any(u8::is_ascii_digit));
}

fn keys(input: &[u8]) {
    let (template, key) = halves(input);
    let Ok(template) = Template::parse(&String::from_utf8_lossy(template)) else { return };
    let count = template.placeholders().len();
    for kind in
        [Kind::Int2, Kind::Int8, Kind::Numeric, Kind::Uuid, Kind::Date, Kind::Text, Kind::Char]
    {
        let Ok(codec) =
            KeyCodec::new(&template, &vec![kind; count], &vec![Default::default(); count])
        else {
            continue;
        };
        let Ok(stored) = codec.canonical(key) else { continue };
        // A row has one stored key, whichever spelling asks for it.
        assert_eq!(codec.params(&stored), codec.params(key));
        assert_eq!(codec.canonical(&stored), Ok(stored.clone()));
    }
}

fn urls(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    drop((PostgresUrl::parse(&text), RedisUrl::parse(&text)));
}

fn config(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    // Some settings name a file, which would be read. An escape could spell one.
    if !["file", "tls_", "\\"].iter().any(|part| text.to_lowercase().contains(part)) {
        let outcome = Config::parse(None, &text, Default::default());
        assert!(outcome.err().is_none_or(|faults| !faults.0.is_empty()));
    }
}
