//! What a client has called itself. Invariant: it is said again on each dedicated connection.

use bytes::Bytes;

use crate::resp::Request;

const MAX_INFO: usize = 4;

#[derive(Default)]
pub struct ClientInfo {
    name: Option<Bytes>,
    info: Vec<Request>,
}

impl ClientInfo {
    pub fn replay(&self) -> impl Iterator<Item = Request> {
        let name = self.name.iter().map(|name| Request::new(&[b"CLIENT", &b"SETNAME"[..], name]));
        name.chain(self.info.iter().cloned())
    }

    pub fn set_name(&mut self, name: &[u8]) {
        self.name = (!name.is_empty()).then(|| Bytes::copy_from_slice(name));
    }

    pub fn name(&self) -> Option<&[u8]> {
        self.name.as_deref()
    }

    /// `request` is a `CLIENT SETINFO`.
    pub fn set_info(&mut self, request: &Request) {
        self.info.retain(|earlier| !earlier.word(2).eq_ignore_ascii_case(request.word(2)));
        self.info.truncate(MAX_INFO - 1);
        self.info.push(Request::new(&request.words().collect::<Vec<_>>()));
    }
}
