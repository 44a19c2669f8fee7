//! What `AUTH`, `HELLO` or `SELECT` asks for. Invariant: a form that is not known gives nothing.

use bytes::Bytes;

use super::command::LoginCommand;
use super::words::{NameBuffer, has_option, option};
use crate::redis::{Credentials, Profile};
use crate::resp::{self, Protocol, Request};

pub struct ProfileChange {
    pub profile: Profile,
    pub logs_in: bool,
    pub name: Option<Bytes>,
}

impl ProfileChange {
    pub fn parse(command: LoginCommand, request: &Request, current: &Profile) -> Option<Self> {
        let mut change = Self { profile: current.clone(), logs_in: false, name: None };
        let mut words = request.words().skip(1);
        match (command, request.word_count()) {
            (LoginCommand::Auth, 2) => change.log_in(None, words.next()?),
            (LoginCommand::Auth, 3) => change.log_in(Some(words.next()?), words.next()?),
            (LoginCommand::Select, 2) => {
                change.profile.db = resp::integer(words.next()?)?.try_into().ok()?
            }
            (LoginCommand::Hello, 1) => {}
            (LoginCommand::Hello, _) => {
                change.profile.protocol = match words.next()? {
                    b"2" => Protocol::Resp2,
                    b"3" => Protocol::Resp3,
                    _ => return None,
                };
                while let Some(word) = words.next() {
                    match option(word, &mut NameBuffer::default()) {
                        b"auth" => change.log_in(Some(words.next()?), words.next()?),
                        b"setname" => change.name = Some(Bytes::copy_from_slice(words.next()?)),
                        _ => return None,
                    }
                }
            }
            _ => return None,
        }
        Some(change)
    }

    /// Whether it is a `HELLO` with options after its `AUTH`.
    pub fn has_later_options(command: LoginCommand, request: &Request) -> bool {
        command == LoginCommand::Hello && request.word_count() > 5 && has_option(request, b"auth")
    }

    fn log_in(&mut self, username: Option<&[u8]>, password: &[u8]) {
        (self.profile.credentials, self.logs_in) =
            (Some(Credentials::new(username, password)), true);
    }
}
